import numpy as np

from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.records.serialization import from_data, to_data

LIMITS = RowLimits(returning=5, newcomers=4)


def write(ledger, number, *names):
    return ledger.with_rows(number, names, LIMITS, value=np.full((len(names), 2), number, "f4"))


def test_a_row_is_replaced_and_a_strangers_is_zeros():
    first = write(ClientTable(), 1, "a", "b")
    second = write(first, 2, "a")
    assert second.recall("value", ["a", "b", "c"], [2]).tolist() == [[2, 2], [1, 1], [0, 0]]
    assert second.turns_of(["a", "b", "c"]).tolist() == [2, 1, 0]
    assert first.recall("value", ["a"], [2]).tolist() == [[1, 1]]


def test_clients_that_come_once_do_not_crowd_out_one_that_returns():
    ledger = write(write(ClientTable(), 1, "regular"), 2, "regular")
    for number in range(3, 100):
        ledger = write(ledger, number, f"visitor-{number}")
    assert "regular" in ledger
    assert len(ledger.names) == 1 + LIMITS.newcomers + 1


def test_it_survives_json_exactly():
    ledger = ClientTable().with_rows(1, ["a"], LIMITS, value=np.array([[1 / 3]], np.float16))
    restored = from_data(ClientTable, to_data(ledger))
    assert restored.columns["value"].tobytes() == ledger.columns["value"].tobytes()
    assert restored.names == ("a",)
