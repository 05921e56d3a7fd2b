"""Writes TVM's graph JSON."""

import itertools


def node(name, function=None, inputs=(), shapes=((4,),), dtype="float32", flatten=False):
    """With no function, an input. A reference is a node's position, or that and an output's."""
    entry = {"op": "tvm_op" if function else "null", "name": name}
    entry["inputs"] = [[*each, 0] if isinstance(each, tuple) else [each, 0, 0] for each in inputs]
    if function:
        counts = {"num_inputs": len(inputs), "num_outputs": len(shapes), "flatten_data": int(flatten)}
        entry["attrs"] = {"func_name": function, "hash": "5e", **{k: str(n) for k, n in counts.items()}}
    return entry, [list(shape) for shape in shapes], [dtype] * len(shapes)


def document(nodes, heads):
    entries, shapes, dtypes = zip(*nodes)
    return {
        "nodes": list(entries),
        "arg_nodes": [position for position, entry in enumerate(entries) if entry["op"] == "null"],
        "node_row_ptr": [0, *itertools.accumulate(map(len, shapes))],
        "heads": [list(each) if isinstance(each, tuple) else [each, 0] for each in heads],
        "attrs": {
            "shape": ["list_shape", [*itertools.chain(*shapes)]],
            "dltype": ["list_str", [*itertools.chain(*dtypes)]],
            "storage_scope": ["list_str", []],
        },
    }
