"""The built package, installed outside the checkout. These tests reach the package index."""

import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest

from tests.support.processes import ROOT

from .following import Reader

pytestmark = [pytest.mark.only_on("sqlite"), pytest.mark.service("index"), pytest.mark.timeout(600)]

EXTRAS = {
    "redis": "transports.redis",
    "rabbitmq": "transports.rabbitmq",
    "kafka": "transports.kafka",
    "webhook": "transports.webhook",
    "prometheus": "prometheus",
    "otel": "tracing",
    "testing": "testing.factories",
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist, so it shows that the sdist is whole."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def reader_with(requirement, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    (tmp_path / "project").mkdir()
    reader = Reader(tmp_path / "project", python)
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement]
    subprocess.run(install, check=True, env=reader.environment, cwd=tmp_path)
    return reader


def test_the_archives_hold_the_whole_package_and_the_wheel_nothing_else(built):
    files = [path for path in (ROOT / "dirthara_messaging").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    package = {path.relative_to(ROOT).as_posix() for path in files}
    with zipfile.ZipFile(built["wheel"]) as wheel, tarfile.open(built["sdist"]) as sdist:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package
        assert package <= {name.partition("/")[2] for name in sdist.getnames()}
    for part in ("migrations/0001_initial.py", "templates/", "static/", "py.typed"):
        assert any(name.startswith(f"dirthara_messaging/{part}") for name in package)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_project_follows_the_readme(built, tmp_path, origin):
    reader = reader_with(built["wheel"] if origin == "wheel" else f"git+{ROOT.as_uri()}", tmp_path)
    reader.follow_readme(ROOT)
    assert str(tmp_path) in reader.run("python -c 'import dirthara_messaging; print(dirthara_messaging.__file__)'")


@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_works_alone(built, tmp_path, extra):
    reader = reader_with(f"{built['wheel']}[{extra}]", tmp_path)
    use = "tracing.creation_headers('id', 'local')" if extra == "otel" else ""
    (reader.folder / "use.py").write_text(
        "import django, django.conf\n"
        "django.conf.settings.configure(INSTALLED_APPS=['dirthara_messaging'])\ndjango.setup()\n"
        f"import dirthara_messaging.{EXTRAS[extra]}\nfrom dirthara_messaging import tracing\n{use}\nprint('works')"
    )
    assert reader.run("python -W error use.py") == "works\n"
