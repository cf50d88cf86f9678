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


DAYS = pd.date_range("2023-09-20", periods=40)
MONTHS = pd.date_range("2019-11-01", periods=40, freq="MS")
DAY_FORMS = ["%m/%d/%y", "%d/%m/%y", "%y-%m-%d", "%d-%b-%Y", "%b %d, %Y", "%A, %d %B %Y", "%Y%m%d", "%FT%T+02:00"]
MONTH_FORMS = ["%m.%Y", "%Y%m", "%b %Y", "%b-%y", "%YM%m", "%Y年%m月"]
DATED = {
    **{form: {"when": DAYS.strftime(form)} for form in DAY_FORMS},
    **{form: {"when": MONTHS.strftime(form)} for form in MONTH_FORMS},
    "quarters": {"when": [f"Q{index % 4 + 1} {2000 + index // 4}" for index in range(40)]},
    "epoch seconds": {"when": DAYS.as_unit("s").asi8},
    "epoch milliseconds": {"when": DAYS.as_unit("ms").asi8},
    "day numbers": {"when": range(45200, 45240)},
    "years": {"Jahr": range(1980, 2020)},
    "seconds": {"time": range(40)},
    "day numbers with a decimal comma": {"when": [f"45200,{index:02}" for index in range(40)]},
    "weeks": {"week": range(1, 41)},
    "year,day of the year": {"YEAR": DAYS.year, "DOY": DAYS.day_of_year},
    "year,month": {"month": MONTHS.month, "year": MONTHS.year},
    "year,month,day": {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
    "year,month name,day": {"year": DAYS.year, "month": DAYS.strftime("%b"), "day": DAYS.day},
}


@pytest.mark.parametrize("form", DATED)
def test_newest_first_is_refused_however_the_dates_are_written(tmp_path, form):
    table = pd.DataFrame({"shop": "Leeds", **DATED[form], "price": range(40)})
    table.to_csv(path := str(tmp_path / "series.csv"), index=False)
    assert read_series(path, "price")[1].tolist() == list(range(40))
    table[::-1].reset_index(drop=True).to_csv(path)
    with pytest.raises(ValueError, match="oldest first"):
        read_series(path, "price")


def test_a_falling_measurement_is_not_taken_for_dates(tmp_path):
    falling = {"stock": range(90, 50, -1), "gold": [2050 - day + 3 * (day % 2) for day in range(40)]}
    pd.DataFrame({**falling, "price": range(2040, 2000, -1)}).to_csv(path := str(tmp_path / "series.csv"))
    with pytest.warns(UserWarning, match="no dates could be read"):
        assert read_series(path, "price")[1][0] == 2040


def test_a_measurement_that_looks_like_dates_does_not_overrule_the_years(tmp_path):
    table = pd.DataFrame({"stock": range(40_040, 40_000, -1), "Jahr": range(1980, 2020), "price": range(40)})
    table.to_csv(path := str(tmp_path / "series.csv"), index=False)
    with pytest.warns(UserWarning, match="no dates could be read"):
        assert read_series(path, "price")[1][0] == 0


@pytest.mark.parametrize("form", ["%Y年%m月%d日", "%d.%m.%Y г.", "%G-W%V-%u", "%y%m%d"])
def test_dates_that_cannot_be_read_get_a_warning_that_shows_the_order_taken(tmp_path, form):
    dates = DAYS.strftime(form)[::-1]
    pd.DataFrame({"when": dates, "price": range(40)}).to_csv(path := str(tmp_path / "series.csv"), index=False)
    with pytest.warns(UserWarning, match=rf"row 2 \({dates[0]}, 0\) is taken as the oldest"):
        read_series(path, "price")


@pytest.mark.parametrize("label", ["Summe", "合計", ""])
def test_a_total_in_the_last_row_is_named_whatever_it_is_called(tmp_path, label):
    table = pd.DataFrame({"when": [*DAYS.strftime("%F"), label], "price": [*range(40), 780]})
    table.to_csv(path := str(tmp_path / "series.csv"), index=False)
    with pytest.warns(UserWarning, match="row 42, column price: 780 is the sum"):
        read_series(path, "price")


def test_the_date_column_does_not_choose_the_decimal_mark(tmp_path):
    rows = [f"{month:%m.%Y};1,{index * 25:03}\n" for index, month in enumerate(MONTHS)]
    (path := tmp_path / "series.csv").write_text("Monat;v\n" + "".join(rows))
    with pytest.raises(ValueError, match=r"row 2, column v.*task\.decimal=comma"):
        read_series(str(path), "v")
    assert read_series(str(path), "v", decimal="comma")[1][:2].tolist() == [1, 1.025]


@pytest.mark.parametrize(
    ("top", "bottom", "note"),
    [("2023\n", "", r"row 1 \(2023\).*task\.header=true"), ("#VALUE!\n", "", "#VALUE!"), ("", '""\n', "row 41")],
)
def test_a_doubtful_first_or_last_row_is_named(tmp_path, top, bottom, note):
    (path := tmp_path / "series.csv").write_text(top + "4.5\n5.5\n" * 20 + bottom)
    with pytest.warns(UserWarning, match=note):
        read_series(str(path), None)
