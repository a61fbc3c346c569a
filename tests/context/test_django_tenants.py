import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.only_on("postgresql")


@pytest.mark.timeout(600)
def test_a_project_on_django_tenants():
    arguments = ["tests/context/tenant_project/scenarios.py", "--ds=tests.context.tenant_project.settings"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
