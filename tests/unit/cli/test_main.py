import subprocess
import sys


def test_help_imports_nothing_heavy():
    code = "import sys; from ulpwatch.cli.main import build; build(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"celery", "fastapi", "httpx", "numpy", "pydantic", "rich", "sqlalchemy"} & set(imported)
