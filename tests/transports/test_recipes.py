"""The code in the docs on Celery, transports and plain JSON, run as written."""

import io
import logging
import re
import sys
import unittest
from types import ModuleType

import pytest
from amqp.exceptions import MessageNacked
from celery import Celery, _state, signals
from celery.contrib.testing.worker import start_worker
from kombu import Exchange, Queue
from kombu.exceptions import OperationalError

from dirthara_messaging.testing import drain_outbox

from ..support.outbox import commit, effects, rows
from ..support.processes import ROOT
from ..support.servers import free_port
from ..support.waiting import wait_until
from .helpers import JOBS, run
from .servers import REDIS_URL
from .streams import RabbitQueue


@pytest.fixture
def load(monkeypatch):
    def load(page, containing=""):
        module = ModuleType("billing")
        monkeypatch.setitem(sys.modules, "billing", module)
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
            if containing in code:
                exec(code, vars(module))
        return module

    return load


@pytest.fixture
def recipe(load, configure, monkeypatch):
    recipe = load("celery.md")
    configure(ROUTES={recipe.RenderInvoice: "celery"}, DESTINATIONS=recipe.DIRTHARA_MESSAGING["DESTINATIONS"])

    def use(url, name="unused", **arguments):
        app = Celery(broker=url, set_as_current=False, fixups=[])
        app.conf.update(
            broker_transport_options=recipe.CELERY_BROKER_TRANSPORT_OPTIONS,
            task_queues=[Queue(name, Exchange(name, "topic"), "#", queue_arguments=arguments)],
            task_default_queue=name,
            worker_enable_remote_control=False,
        )
        # The dispatcher's threads find the app as the default, which is what a project's celery.py makes it.
        monkeypatch.setattr(_state, "default_app", app)
        monkeypatch.setattr(_state._tls, "current_app", None)
        return app

    recipe.use = use
    return recipe


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
@pytest.mark.service("rabbitmq")
def test_a_celery_worker_runs_the_task_under_the_messages_id(db, enter, recipe, request):
    queue, ran = enter(RabbitQueue()), []
    app = enter(recipe.use(queue.url, queue.name))

    @app.task(name="billing.render_invoice", bind=True, shared=False)
    def render_invoice(task, order_id):
        ran.append((order_id, task.request.id))

    commit([recipe.RenderInvoice(7)])
    drain_outbox()
    # With a receiver for this signal, the worker leaves the suite's logging alone.
    signals.setup_logging.connect(keep_logging := lambda **_: None)
    request.addfinalizer(lambda: signals.setup_logging.disconnect(keep_logging))
    with start_worker(app, perform_ping_check=False, shutdown_timeout=60):
        assert wait_until(lambda: ran) == [(7, str(rows.delivered().get().message_id))]
    assert logging.getLogger().level == logging.WARNING


@pytest.mark.service("rabbitmq")
def test_a_celery_task_that_the_broker_refuses_is_sent_again(db, enter, recipe):
    full = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queue = enter(RabbitQueue(arguments=full))
    enter(recipe.use(queue.url, queue.name, **full))
    queue.put(b"filler")
    commit([recipe.RenderInvoice(7)])
    with pytest.raises(OperationalError) as caught:
        drain_outbox()
    assert isinstance(caught.value.__cause__, MessageNacked)
    assert queue.take() == [b"filler"]
    drain_outbox(advance=5)
    assert (len(queue.take()), rows.delivered().get().attempts) == (1, 2)


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_a_celery_task_waits_while_the_broker_is_down(db, enter, recipe):
    enter(recipe.use(f"amqp://127.0.0.1:{free_port()}"))
    commit([recipe.RenderInvoice(7)])
    with pytest.raises(OperationalError):
        drain_outbox()
    assert rows.pending().get().attempts == 1


@pytest.mark.service("rabbitmq")
def test_the_plain_json_reader_works(transactional_db, enter, load, configure):
    queue = enter(RabbitQueue())
    source = queue.source({"put": JOBS["job"]}) | {"TRANSPORT": load("inbox.md", "class ").PaymentsReader}
    configure(SOURCES={"payments": source})
    queue.put(*[b'{"event_id": 1, "order_id": 9, "number": 4}'] * 2)
    run("outbox_consume", "payments", "--once")
    drain_outbox()
    assert (effects(), rows.get().key) == ([4], "9")


@pytest.mark.service("redis")
def test_the_conformance_example_passes(load):
    example = load("transports/your-own.md")
    example.URL = REDIS_URL
    suite = unittest.defaultTestLoader.loadTestsFromTestCase(example.RedisTests)
    result = unittest.TextTestRunner(output := io.StringIO()).run(suite)
    assert result.testsRun
    assert result.wasSuccessful(), output.getvalue()
