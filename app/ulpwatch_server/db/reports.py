"""How a report lies in its row. Nearly all results are passes, so theirs are compressed."""

import base64
import json
import zlib
from typing import Any

import sqlalchemy as sa

from ulpwatch.jsonable import Json

# A larger report stays JSON, so that a query can fetch one key of it.
_MOST_PACKED_BYTES = 2**15
# A report is too short to compress well by itself. Stored rows need these very bytes, so never change them.
_DICTIONARY = (
    b'{"rule":"allclose","params":{"rtol":1e-05,"atol":1e-08,"equal_nan":false},"details":{"derived":["atol"]}'
    b'"hardware":"cpu","accumulation":"underflow":"operations":"cancellation":"bfloat16","float16","float64"'
    b'{"index":[0,0],"actual":0.0,"expected":0.0,"abs_error":"rel_error":"ulp":"severity":'
    b'{"format":1,"passed":true,"status":"passed","shape":[],"dtype":"float32","stats":{"count":,"finite":,'
    b'"max_abs":,"mean_abs":,"mean_signed":,"max_rel":,"max_ulp":,"rmse":,"cosine":0.9999999999999,'
    b'"nonfinite_mismatches":0,"ulp_histogram":[{"min":0,"max":0,"count":},{"min":1,"max":1,"count":},'
    b'{"min":2,"max":3,"count":},{"min":4,"max":7,"count":},{"min":8,"max":15,"count":},'
    b'{"min":16,"max":31,"count":},{"min":32,"max":63,"count":},{"min":64,"max":127,"count":},'
    b'{"min":128,"max":255,"count":},{"min":256,"max":511,"count":},{"min":512,"max":1023,"count":},'
    b'{"min":1024,"max":2047,"count":},{"min":2048,"max":4095,"count":},{"min":4096,"max":8191,"count":},'
    b'{"min":8192,"max":16383,"count":},{"min":16384,"max":32767,"count":},{"min":32768,"max":65535,"count":},'
    b'{"min":65536,"max":131071,"count":},{"min":131072,"max":262143,"count":},{"min":262144,"max":524287,'
    b'"count":}]},"checks":[{"rule":"auto","passed":true,"failures":0,"value":0.,"limit":1,"reason":null,'
    b'"params":{},"details":{"tests":[{"test":"element","value":0.,"limit":1,"passed":true},{"test":"bias",'
    b'"value":0.0,"limit":0.00390625,"passed":true}],"certainty":null,"terms":{"output_rounding":},'
    b'"worst_index":[]}}],"mismatches":[],"guards":{"before":{"checked":16384,"errors":0,"writes":[]},'
    b'"inside":{"checked":0,"errors":0,"writes":[]},"after":{"checked":16384,"errors":0,"writes":[]}},'
    b'"modified_inputs":[],"findings":[],"warnings":[],"heatmap":{"metric":"allowance","shape":[256,256],'
    b'"cell_shape":[1,1]},"sensitivity":,"repeats":null,"shrunk":null,"sampling":null,"listing":null,'
    b'"accumulated":null,"shows":null,"layer":null,"first_failure":null,"parts":{}}'
)


class StoredReport(sa.TypeDecorator[Json]):
    """A small pass without warnings is a JSON string, in which SQL finds no key. Any other is an object."""

    impl = sa.JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Json | None, dialect: sa.Dialect) -> Json | str | None:
        if value is None or not value.get("passed") or value.get("warnings"):
            return value
        if len(text := json.dumps(value, separators=(",", ":")).encode()) > _MOST_PACKED_BYTES:
            return value
        packer = zlib.compressobj(zdict=_DICTIONARY)
        return base64.b64encode(packer.compress(text) + packer.flush()).decode()

    def process_result_value(self, value: Json | str | None, dialect: sa.Dialect) -> Json | None:
        return _unpack(value) if isinstance(value, str) else value

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        # Or an index into the report would be taken for a report.
        return self.impl_instance.coerce_compared_value(op, value)


class _ReportKey(sa.TypeDecorator[Any]):
    impl = sa.JSON
    cache_ok = True

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return _unpack(value).get(self.key) if isinstance(value, str) else value


def report_key(report: sa.SQLColumnExpression[Any], key: str) -> sa.ColumnElement[Any]:
    """SQL for a list or object in a report, whether or not that is compressed."""
    stored = sa.type_coerce(report, sa.JSON())
    is_packed = sa.func.substr(sa.cast(stored, sa.Text()), 1, 1) == '"'
    return sa.type_coerce(sa.case((is_packed, stored), else_=stored[key]), _ReportKey(key))


def _unpack(packed: str) -> Json:
    report: Json = json.loads(zlib.decompressobj(zdict=_DICTIONARY).decompress(base64.b64decode(packed)))
    return report
