import pytest

from stackllm._jobs import polling, submitter, triage


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.db"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(submitter, "_TICK_SECONDS", 0.002)
    monkeypatch.setattr(polling, "_FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(polling, "_LONGEST_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(polling, "_LISTING_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(triage, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(triage, "_LONGEST_PAUSE_SECONDS", 0.01)
