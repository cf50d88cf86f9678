import os
from pathlib import Path

import pytest

from layerbench.harness.config.expand import expand
from layerbench.harness.errors import UsageError
from layerbench.impls.layers import RNN, Conv2D, MatMul, Network

CLEAN = "cell,hidden_size,batch_size,bidirectional,dtype\ngru,256,4,true,fp16\nlstm,1024,8,false,fp32\n"


@pytest.fixture
def cases_of(tmp_path):
    def read(text, *overrides):
        path = tmp_path / "my shapes.csv"
        path.write_text(text, encoding="utf-8")
        return expand(["sweep=table", f"sweep.path={path}", "impl=numpy", *overrides]).cases

    return read


def test_each_row_is_a_case(cases_of):
    problems = [(case.dtype, case.problem().network) for case in cases_of(CLEAN)]
    assert problems == [
        ("fp16", Network((64, 4, 256), (RNN("gru", 256, bidirectional=True),))),
        ("fp32", Network((64, 8, 1024), (RNN("lstm", 1024),))),
    ]


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_cases(cases_of):
    saved = (
        "\ufeffOur shapes, March;;;;;\r\n\r\nCell;Hidden Size;BATCH_SIZE;Bidirectional;dtype;Notes\r\n"
        "GRU;256,0;4;TRUE;FP16;the encoder\r\n;;;;;\r\nLSTM;1.024;8;no;fp32;\r\n"
    )
    assert cases_of(saved) == cases_of(CLEAN)


def test_rows_that_an_unclosed_quote_swallows_are_named(cases_of):
    text = 'hidden_size,batch_size,remark\n8,1,"the usual\n16,2,small\n32,4,large\n'
    with pytest.warns(UserWarning, match="row 2 has a quoted cell of several lines"):
        assert len(cases_of(text, "+sweep.ignore=[remark]")) == 1


def test_the_columns_say_which_workload_it_is(cases_of):
    (case,) = cases_of("filters,kernel_size,padding\n8,3x5,same\n")
    assert case.problem().network.layers == (Conv2D(8, (3, 5), padding="same"),)
    mixed = cases_of("workload,units,m\ndense,7,\nmatmul,,9\n")
    assert [(case.workload.name, case.workload.changes()) for case in mixed] == [
        ("dense", {"units": 7}),
        ("matmul", {"m": 9}),
    ]


def test_the_command_line_wins_over_a_column(cases_of):
    assert {case.workload.values["batch_size"] for case in cases_of(CLEAN, "workload.batch_size=2")} == {2}


def test_other_names_can_be_mapped_or_passed_over(cases_of):
    mapping = ("sweep.columns={hidden_size:H}", "sweep.words.cell.vanilla=relu", "sweep.ignore=[ms]")
    (case,) = cases_of("h,cell,ms\n32,Vanilla,1.5\n", *mapping)
    assert case.problem().network.layers == (RNN("relu", 32),)


@pytest.mark.parametrize(
    ("row", "column", "advice"),
    [
        ("gru,big,4,true,fp16", "hidden_size", "not a finite number"),
        ("gru,2.5,4,true,fp16", "hidden_size", "whole number"),
        ("gru,8,-1,true,fp16", "batch_size", "out of range"),
        ("gru,8,,true,fp16", "batch_size", "empty"),
        ("gur,8,4,true,fp16", "cell", "gru"),
        ("${oc.env:HOME},8,4,true,fp16", "cell", "not a value"),
        ("gru,8,4,both,fp16", "bidirectional", "true or false"),
        ("gru,8,4,true,fp8", "dtype", "not valid"),
    ],
)
def test_a_bad_cell_costs_its_row_and_is_named(cases_of, row, column, advice):
    *good, bad = cases_of(f"Title\n{CLEAN}\n{row}\n")
    assert [case.invalid for case in good] == [None, None]
    assert f"row 6, column {column}: " in bad.invalid
    assert advice in bad.invalid


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cell,hiden_size\ngru,8\n", "Did you mean hidden_size"),
        ("hidden_size,filters\n8,8\n", "filters, which workload=rnn lacks"),
        ("8,8\n", "no header"),
        ("batch_size,Batch Size\n1,2\n", "two columns"),
        ("hidden_size\n", "no rows"),
    ],
)
def test_a_bad_header_stops_the_run(cases_of, text, message):
    with pytest.raises(UsageError, match=message):
        cases_of(text)


def test_a_table_sweep_needs_its_file():
    with pytest.raises(UsageError, match=r"Add sweep\.path"):
        expand(["sweep=table"])
    with pytest.raises(UsageError, match="Check the path"):
        expand(["sweep.path=none.csv"])


@pytest.mark.parametrize(
    ("kind", "text", "network"),
    [
        (
            "rnn",
            "hidden,batch,timesteps,cell\n12,2,5,vanilla",
            Network((5, 2, 12), (RNN("relu", 12, skip_input=True),)),
        ),
        (
            "conv",
            "w,h,c,n,k,filter_w,filter_h,pad_w,pad_h,stride_w,stride_h\n70,16,1,4,32,20,5,3,0,2,1",
            Network((4, 16, 70, 1), (Conv2D(32, (5, 20), (1, 2), (0, 3), bias=False),)),
        ),
        # Its A, transposed, is 7 × 5 column-major: our kernel, as 5 rows of 7.
        ("gemm", "m,n,k,a_t,b_t\n5,3,7,1,0", Network((3, 7), (MatMul(5, transpose_b=True),))),
    ],
)
def test_deepbenchs_conventions_are_translated(cases_of, kind, text, network):
    (case,) = cases_of(text, f"sweep=deepbench_{kind}")
    assert case.problem().network == network


@pytest.mark.skipif("LAYERBENCH_TEST_DATA" not in os.environ, reason="needs DeepBench's lists")
@pytest.mark.parametrize(("kind", "distinct"), [("rnn", 53), ("conv", 90), ("gemm", 160)])
def test_deepbenchs_lists_have_no_invalid_row(kind, distinct):
    path = Path(os.environ["LAYERBENCH_TEST_DATA"], "deepbench", f"{kind}_train_problems.csv")
    cases = expand([f"sweep=deepbench_{kind}", f"sweep.path={path}", "impl=numpy"]).cases
    assert [case.invalid for case in cases] == [None] * distinct


def test_a_decimal_comma_is_not_read_as_a_pair(cases_of):
    cases = cases_of("filters;kernel_size;padding\n8,0;3,0;1,0\n9;3,5;1,0\n9;3,5;1x0\n")
    assert cases[0].workload.changes() == {"filters": 8, "padding": 1}
    assert "row 3, column padding: 1,0 could be a number or a pair. Write 1 or 1x0." in cases[1].invalid
    assert cases[2].workload.changes() == {"filters": 9, "kernel_size": [3, 5], "padding": [1, 0]}


def test_a_size_that_can_be_read_in_two_ways_stops_the_run_until_a_key_settles_it(cases_of):
    text = "hidden_size;ms\n1,024;0,5\n"
    with pytest.raises(UsageError, match=r"row 2, column hidden_size: the mark in 1,024.*sweep\.decimal=point"):
        cases_of(text, "sweep.ignore=[ms]")
    options = ("sweep.decimal=point", "sweep.separator=semicolon", "sweep.header=true")
    assert cases_of(text, "sweep.ignore=[ms]", *options) == cases_of("hidden_size\n1024\n")
    with pytest.raises(UsageError, match="semicolon"):
        cases_of(text, "sweep.separator=colon")


def test_a_pair_does_not_choose_the_decimal_mark(cases_of):
    with pytest.raises(UsageError, match=r"sweep\.decimal"):
        cases_of("filters;kernel_size\n1,000;3,5\n")
