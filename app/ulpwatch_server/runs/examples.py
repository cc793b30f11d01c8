"""The request bodies that the OpenAPI document shows. A test posts each of them."""

from fastapi.openapi.models import Example

_ADD = """void add(const float *a, const float *b, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = a[i] + b[i];
}
"""

RUN_EXAMPLES = {
    "kernel": Example(
        summary="A C kernel, swept over two sizes",
        value={
            "project": "hello",
            "commit": "9fceb02",
            "branch": "main",
            "cases": [
                {
                    "name": "add",
                    "op": "add",
                    "dims": {"N": [7, 1000]},
                    "inputs": {"a": {"shape": ["N"]}, "b": {"shape": ["N"]}},
                    "kernel": {
                        "backend": "c",
                        "source": _ADD,
                        "entry": "add",
                        "args": ["a", "b", "out", "N"],
                    },
                }
            ],
        },
    ),
    "judged": Example(
        summary="Verdicts that were reached elsewhere",
        description="With figures, put a report's `to_dict()` as `report` in place of `status`.",
        value={
            "project": "hello",
            "cases": [
                {"name": "add_f16", "status": "passed"},
                {"name": "add_f8", "status": "passed", "message": "Checked on the simulator."},
            ],
        },
    ),
    "tensors": Example(
        summary="An output that was computed elsewhere",
        description='For an uploaded tensor, put `{"tensor": id}` in place of `{"values": ...}`.',
        value={
            "project": "hello",
            "cases": [
                {
                    "name": "simulator",
                    "actual": {"values": [[1.0, 2.0], [3.0, 4.0000005]]},
                    "expected": {"values": [[1.0, 2.0], [3.0, 4.0]]},
                    "checks": [{"rule": "ulp", "max": 2}],
                }
            ],
        },
    ),
}
