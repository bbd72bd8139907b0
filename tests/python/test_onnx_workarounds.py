"""Each workaround for ONNX models, by the nodes that TensorRT's parser gets, so that its loss shows with no GPU."""

from unittest import mock

import numpy as np
import onnx
import pytest

import trtcore
from onnx_support import model_of
from trtcore._engines import plan


class Nodes:
    """The graph of the one engine that a model becomes. The size `n` changes."""

    def __init__(self, text, opset=20, **weights):
        dims = {"dims": {"n": (1, 2, 4)}} if "[n" in text else {}
        with mock.patch.object(plan, "build_engine", wraps=plan.build_engine) as build:
            fast = trtcore.compile(model_of(text, opset, **weights), verify=False, cache=False, **dims)
        assert len(fast.report.engines) == 1 and not fast.report.fallbacks, str(fast.report)
        self.graph = onnx.load_from_string(build.call_args.args[1].model).graph
        self.names = [node.op_type for node in self.graph.node]

    def all(self, name):
        return [node for node in self.graph.node if node.op_type == name]

    def source(self, value):
        """The type of the node that gives a value, or None for an input or a weight."""
        return next((node.op_type for node in self.graph.node if value in node.output), None)

    def sources(self, name):
        """The source of each input of the one node of this type."""
        (node,) = self.all(name)
        return [self.source(value) for value in node.input]

    def attributes(self, name, attribute):
        found = (each for node in self.all(name) for each in node.attribute if each.name == attribute)
        return [onnx.helper.get_attribute_value(each) for each in found]


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_two_convolutions_are_added_by_a_reduction(name, dtype):
    text = f"({name}[1, 8, 4, 4] x) => ({name}[1, 8, 4, 4] y) {{ a = Conv (x, u)  b = Conv (x, v)  y = Add (a, b) }}"
    net = Nodes(text, u=weights(8, 8, 1, 1).astype(dtype), v=-weights(8, 8, 1, 1).astype(dtype))
    assert "ReduceSum" in net.names and "Add" not in net.names


def test_a_grouped_convolution_like_an_earlier_one_gets_spare_groups():
    text = """(float[n, 16, 9, 9] x) => (float[n, 16, 3, 3] y) {
        a = Conv <group = 16> (x, u)  y = Conv <group = 16> (a, v)
    }"""
    assert Nodes(text, u=weights(16, 1, 3, 3), v=weights(16, 1, 5, 5)).attributes("Conv", "group") == [16, 24]


def test_a_square_matrix_times_itself_gets_spare_columns():
    assert Nodes("(float[2, 8, 8] x) => (float[2, 8, 8] y) { y = MatMul (x, x) }").sources("MatMul") == [None, "Pad"]


@pytest.mark.parametrize("product", ["MatMul", "Gemm", 'Einsum <equation = "ik,kj->ij">'])
def test_a_product_is_a_stack_of_one_with_its_pointwise_nodes(product):
    net = Nodes(f"(float[6, 8] x) => (float[6, 4] y) {{ p = {product} (x, w)  y = Relu (p) }}", w=weights(8, 4))
    kind = "Einsum" if "Einsum" in product else "MatMul"
    assert (net.sources(kind)[0], net.sources("Relu")) == ("Unsqueeze", [kind])


def test_a_rounded_quotient_has_a_divisor_of_its_own_shape():
    text = "(float[4, 8] x, float[4, 1] step) => (float[4, 8] y) { q = Div (x, step)  y = Round (q) }"
    assert Nodes(text).sources("Div") == [None, "Where"]


def test_an_upper_triangle_is_a_selection():
    net = Nodes("(float[4, 4] x) => (float[4, 4] y) { y = Trilu (x) }")
    assert "Where" in net.names and "Trilu" not in net.names


def test_padding_crops_before_it_wraps():
    net = Nodes('(float[2, 6] x) => (float[2, 6] y) { y = Pad <mode = "wrap"> (x, pads) }', pads=[0, 2, 0, -2])
    assert len(net.all("Pad")) == 2


def test_a_global_norm_takes_absolute_values_first():
    assert "Abs" in Nodes("(float[1, 2, 4, 4] x) => (float[1, 2, 1, 1] y) { y = GlobalLpPool <p = 1> (x) }").names


def test_gelu_of_float16_runs_in_float32():
    assert Nodes("(float16[4] x) => (float16[4] y) { y = Gelu (x) }").sources("Gelu") == ["Cast"]


def test_of_two_averages_that_differ_in_what_they_count_only_one_stays():
    text = """(float[1, 2, 7, 7] x) => (float[1, 2, 7, 7] y, float[1, 2, 7, 7] z) {
        y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)
        z = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (x)
    }"""
    assert len(Nodes(text).all("AveragePool")) == 1


def test_negative_indices_are_counted_forwards_along_an_axis_that_changes():
    net = Nodes("(float[n, 4] x) => (float[2, 4] y) { y = Gather (x, places) }", places=[-1, 0])
    assert [net.source(node.input[1]) for node in net.all("Gather") if node.input[0] == "x"] == ["Where"]


def test_a_recurrence_on_one_short_row_gets_two():
    text = "(float[3, 1, 2] x) => (float[3, 1, 1, 2] y) { y = RNN <hidden_size = 2> (x, w, r) }"
    assert Nodes(text, w=weights(1, 2, 2), r=-weights(1, 2, 2)).sources("RNN")[0] == "Concat"


def test_the_elements_of_an_input_that_only_gives_a_size_are_read():
    net = Nodes("(float[n, 4] like, float[4] row) => (float[n, 4] y) { shape = Shape (like)  y = Expand (row, shape) }")
    assert {node.op_type for node in net.graph.node if "like" in node.input} > {"Shape"}
