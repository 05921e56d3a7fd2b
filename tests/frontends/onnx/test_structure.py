"""Functions, control flow, sequences, older opsets, and forms of ops that ONNX's own tests leave out."""

import numpy as np
import pytest

import tritonexec as tx
from tests.frontends.onnx.models import assert_agrees, floats, integers, onnx, outputs, parse
from tritonexec.frontends.onnx import from_onnx

LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def test_local_functions_nest_and_pass_attributes(device):
    functions = f"""
        {LOCAL} Leak<slope: float = 0.5>(x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
        {LOCAL} Fold<steep>(x, shape) => (y) {{
            t = local.Leak<slope: float = @steep>(x)
            y = Reshape(t, shape)
        }}
    """
    model = parse(
        "(float[6] x, int64[2] shape) => (float[a, b] y, float[6] z) {"
        " y = local.Fold<steep=0.25>(x, shape) z = local.Leak(x) }",
        functions=functions,
    )
    x = floats(6)
    y, z = outputs(tx.compile(model, device=device), x, integers(2, 3))
    np.testing.assert_array_equal(y, np.where(x < 0, x / 4, x).reshape(2, 3))
    np.testing.assert_array_equal(z, np.where(x < 0, x / 2, x))


def test_a_branch_on_a_size_is_chosen_for_each_call(device):
    model = parse("""(float[n] x) => (float[n] y) <int64 three = {3}> {
        size = Size(x)
        short = Less(size, three)
        y = If(short) <then_branch = a () => (float[n] r) { r = Neg(x) },
                       else_branch = b () => (float[n] r) { r = Exp(x) }>
    }""")
    assert_agrees(model, device, [floats(2)], [floats(5)], [floats(1)])


@pytest.mark.parametrize("trips", [1, 3, 9])
def test_a_loop_unrolls_until_its_count_or_its_condition_ends(trips, device):
    model = parse(f"""(float[n] x) => (float[n] last, float[t, n] all)
        <int64 trips = {{{trips}}}, int64 four = {{4}}, bool yes = {{1}}> {{
        last, all = Loop(trips, yes, x) <body = step (int64 i, bool go, float[n] v)
                                          => (bool more, float[n] w, float[n] row) {{
            more = Less(i, four)
            w = Add(v, x)
            row = Neg(w)
        }}>
    }}""")
    assert_agrees(model, device, [floats(2)], [floats(3)])


def test_a_scan_runs_backwards_along_any_axis(device):
    model = parse("""(float[2] start, float[2, n] x) => (float[2] last, float[2, n] sums) {
        last, sums = Scan(start, x) <num_scan_inputs=1,
            scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = step (float[2] a, float[2] b) => (float[2] c, float[2] d) {
                c = Add(a, b)
                d = Identity(c)
            }>
    }""")
    assert_agrees(model, device, [floats(2), floats(2, 3)], [floats(2), floats(2, 1)])


def test_sequences_fold_away(device):
    model = parse("""(float[5, n] x) => (float[m, n] y, int64 count, float[k, n] part)
        <int64 two = {2}, int64 first = {0}, int64 end = {-1}> {
        parts = SplitToSequence(x, two)
        part = SequenceAt(parts, end)
        longer = SequenceInsert(parts, part, first)
        shorter = SequenceErase(longer, two)
        negated = SequenceMap(shorter) <body = each (float[a, b] p) => (float[a, b] q) { q = Neg(p) }>
        count = SequenceLength(negated)
        y = ConcatFromSequence<axis=0>(negated)
    }""")
    assert_agrees(model, device, [floats(5, 3)])


def test_weights_that_are_also_inputs_are_weights(device):
    model = parse("(float[2] x, float[2] w) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }", 8)
    ex = assert_agrees(model, device, [floats(2)])
    assert ex.get_num_inputs() == 1


def test_nodes_need_no_order_and_dead_ones_no_support(device):
    model = parse("(float[2] x) => (float[2] y) { y = Neg(t) unused = Unique(x) t = Abs(x) }")
    np.testing.assert_array_equal(outputs(tx.compile(model, device=device), floats(2))[0], -abs(floats(2)))


def test_a_long_chain_meets_no_recursion_limit():
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(3000))
    assert len(from_onnx(parse(f"(float[2] v0) => (float[2] v3000) {{ {nodes} }}")).nodes) == 3001


FORMS = [
    (7, "", "Slice<starts=[1], ends=[-1], axes=[3]>(x)"),
    (7, "", "Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.5>(x)"),
    (7, "", "Clip<min=-0.5>(x)"),
    (7, "", "Softmax(x)"),
    (7, "", "Upsample<scales=[1.0, 1.0, 2.0, 1.5], mode=\"linear\">(x)"),
    (7, "", "ReduceMean<axes=[0, -1], keepdims=0>(x)"),
    (7, "", "Unsqueeze<axes=[0, 3]>(x)"),
    (10, "float[4] s = {1, 1, 2, 0.5}", "Resize(x, s)"),
    (11, "", "LogSoftmax<axis=2>(x)"),
    (13, "float[4] s = {1, 1, 3, 2}", "Resize(x, , s)"),
    (13, "float[4] s = {1, 1, 2, 2}", 'Resize<mode="linear">(x, , s)'),
    (13, "int64[4] s = {1, 2, 3, 7}",
        'Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , , s)'),
    (18, "int64[8] p = {0, 0, 2, -1, 0, 0, -1, 2}", 'Pad<mode="edge">(x, p)'),
    (18, "int64 i = {-1}", "Gather<axis=2>(x, i)"),
    (18, "", 'MaxPool<kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER">(x)'),
    (18, "",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 1],"
        " ceil_mode=1, count_include_pad=1>(x)"),
    (18, "float[1, 2, 1, 3] w = {1, 2, 3, 4, 5, 6}", 'Conv<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)'),
    (18, "float[2, 1, 1, 3] w = {1, 2, 3, 4, 5, 6}",
        "ConvTranspose<strides=[1, 2], pads=[0, 1, 0, 0], group=2>(x, w)"),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "constant", "node"), FORMS)
def test_forms_of_ops_on_images_of_any_size(opset, constant, node, device):
    model = parse(
        f"(float[1, 2, h, w_] x) => (float[] y) {f'<{constant}>' if constant else ''} {{ y = {node} }}", opset
    )
    assert_agrees(model, device, [floats(1, 2, 4, 6)], [floats(1, 2, 5, 7)])


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, "input_forget=1"),
        ("GRU", 3, "linear_before_reset=1, clip=0.8"),
        (
            "RNN",
            1,
            'activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.1, 0.3], activation_beta=[0.4]',
        ),
    ],
)
def test_recurrent_layers_stop_at_each_length(op, gates, attributes, device):
    model = parse(f"""(float[3, n, 2] x, int32[n] lengths) => (float[] y, float[] h) {{
        y, h = {op}<hidden_size=2, direction="bidirectional", {attributes}>(x, w, r, b, lengths)
    }}""")
    weights = {"w": floats(2, 2 * gates, 2), "r": floats(2, 2 * gates, 2)[::-1], "b": floats(2, 4 * gates)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    assert_agrees(model, device, [floats(3, 2, 2), np.array([3, 2], np.int32)])


@pytest.mark.parametrize(("format", "width"), [("q4_1", 20), ("q5_0", 22), ("q8_0", 34), ("q8_1", 36)])
def test_packed_formats_agree_with_the_reference(format, width, device):
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("needs opset 29")
    from onnx.reference import ReferenceEvaluator

    node = f'y = DequantizePacked<format="gguf:{format}", shape=[2, 32]>(x)'
    model = parse(f"(uint8[{2 * width}] x) => (float[2, 32] y) {{ {node} }}", 29)
    blocks = np.random.default_rng(0).integers(0, 256, (2, width), dtype=np.uint8)
    blocks[:, [1, 3]] &= 0xBF  # Keeps the scales finite.
    (expected,) = ReferenceEvaluator(model).run(None, {"x": blocks.ravel()})
    np.testing.assert_allclose(
        outputs(tx.compile(model, device=device), blocks.ravel())[0], expected, rtol=1e-6
    )


@pytest.mark.parametrize("places", [integers(1, 5), integers([0, 1], [1, 2])])
def test_sparse_initializers_are_filled_in(places, device):
    model = parse("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    stored = map(onnx.numpy_helper.from_array, [floats(2), places], ["w", "places"])
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*stored, [2, 3]))
    assert_agrees(model, device, [floats(2, 3)])


def test_special_values_pass_through_as_in_onnxruntime(device):
    ops = ["Sign", "Relu", "Round", "Sigmoid", "Softsign", "Reciprocal", "Log"]
    ends = ", ".join(f"float[6] y{op}" for op in ops)
    model = parse(f"(float[6] x) => ({ends}) {{ {' '.join(f'y{op} = {op}(x)' for op in ops)} }}")
    assert_agrees(model, device, [np.array([np.nan, np.inf, -np.inf, 0, -2.5, 1.5], np.float32)])


@pytest.mark.parametrize("between", ["Cast<to=6>", "Identity"])
def test_a_logarithm_of_a_sum_sees_the_casts_between(between, device):
    model = parse(f"""(float[4] x) => (float[1] y) {{
        powers = Exp(x) total = ReduceSum(powers) rounded = {between}(total) wide = Cast<to=1>(rounded)
        y = Log(wide)
    }}""")
    assert_agrees(model, device, [floats(4) + 1], tolerance=1e-6)


def test_each_output_of_an_op_keeps_its_name(device):
    model = parse("(float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x) y = Mul(a, b) }")
    ex = tx.compile(model, device=device)
    ex.run(x=floats(4))
    for name, half in zip("ab", np.split(floats(4), 2)):
        np.testing.assert_array_equal(ex.debug_get_output(name).cpu().numpy(), half)


def test_einsum_keeps_an_integer_type(device):
    model = parse('(int32[2, 3] x) => (int32[2] y) { y = Einsum<equation="ij->i">(x) }')
    assert_agrees(model, device, [np.arange(6, dtype=np.int32).reshape(2, 3)])
