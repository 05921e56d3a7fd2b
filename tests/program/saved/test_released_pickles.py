"""Executors that the first release pickled. Between them they name every class that such a pickle can."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.program.saved.models import check_stateful

pytest.importorskip("onnx_ir")


@pytest.fixture(scope="module")
def executors():
    return pickle.loads((Path(__file__).parents[2] / "fixtures" / "executors_v1.pickle").read_bytes())


def test_with_its_state(executors):
    check_stateful(executors["stateful"], calls=12)


def test_with_a_custom_op_and_an_input_that_was_set(executors):
    ex = executors["custom"]
    ex.run(x=torch.tensor([-1.0, 1.0, 2.0]))
    assert ex.get_output(0).tolist() == [0, 3, 6]
    assert ex(torch.ones(100), torch.ones(100))["sum"].tolist() == [3] * 100


def test_of_an_onnx_model_whose_shape_is_an_input(executors):
    y = executors["family"](torch.ones(2, 4), torch.tensor([4, 2]))
    assert y.tolist() == [[0.5, 1], [1.5, 2]] * 2
