import signal
import time

from tests.support.commands import manage
from tests.support.outbox import commit
from tests.support.waiting import wait_until
from tests.testapp.messages import Parcel


def wait_for_a_beat(path):
    wait_until(path.exists)
    before = path.stat().st_mtime_ns
    wait_until(lambda: path.stat().st_mtime_ns > before)


def test_the_file_is_fresh_through_a_long_send_stale_when_frozen_and_gone_after_a_stop(broker, spawn, tmp_path):
    heartbeat, begun, go_on = tmp_path / "alive", tmp_path / "begun", tmp_path / "go-on"
    commit([Parcel(1, f"touch {begun}, wait {go_on}")])
    dispatcher = spawn("outbox_dispatch", "--heartbeat-file", heartbeat)

    wait_until(begun.exists)
    wait_for_a_beat(heartbeat)

    dispatcher.send_signal(signal.SIGSTOP)
    wait_until(lambda: time.time() - heartbeat.stat().st_mtime > 0.75)
    dispatcher.send_signal(signal.SIGCONT)
    wait_for_a_beat(heartbeat)

    go_on.touch()
    assert dispatcher.stop() == 0
    assert not heartbeat.exists()


def test_a_path_that_cannot_be_written_stops_the_start(transactional_db, tmp_path):
    result = manage("outbox_dispatch", "--once", "--heartbeat-file", tmp_path / "missing" / "alive")

    assert result.code == 1
    assert "Cannot write the heartbeat file" in result.err
