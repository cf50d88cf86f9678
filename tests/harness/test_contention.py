import pytest

from layerbench.harness import contention


@pytest.mark.parametrize(
    ("processes", "company", "notes"),
    [(1, False, []), (2, False, [contention.GPU_NOTE]), (2, True, [contention.COMPANY_NOTE])],
)
def test_a_gpu_row_says_who_else_was_there(monkeypatch, processes, company, notes):
    monkeypatch.setattr(contention.nvml, "process_count", lambda: processes)
    monkeypatch.setattr(contention, "had_company", lambda: company)
    assert contention.gpu_notes() == notes
