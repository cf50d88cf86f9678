"""Reading the series of task=forecast."""

import pandas as pd
import pytest

from layerbench.models.tasks.forecast import read_series


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y"])
def test_a_series_with_its_latest_date_first_is_refused(tmp_path, form):
    table = pd.DataFrame({"day": pd.date_range("2020-01-05", periods=40).strftime(form), "price": range(40)})
    table.to_csv(path := str(tmp_path / "series.csv"))
    assert read_series(path, "price")[1].tolist() == list(range(40))
    table[::-1].to_csv(path)
    with pytest.raises(ValueError, match="oldest first"):
        read_series(path, "price")


def test_a_value_that_would_make_the_forecast_nan_is_refused(tmp_path):
    pd.Series([*range(40), 1e308], name="price").to_csv(path := str(tmp_path / "series.csv"), index=False)
    with pytest.raises(ValueError, match="marks a gap"):
        read_series(path, None)


def test_gaps_in_a_lone_column_are_warned_of(tmp_path):
    pd.Series([*range(20), None, *range(20)], name="price").to_csv(path := str(tmp_path / "series.csv"), index=False)
    with pytest.warns(UserWarning, match="1 blank rows"):
        assert len(read_series(path, None)[1]) == 40
