import pickle
from pathlib import Path

from lorakit.base.errors import AdapterError, Detail, RequestError


def nested_error():
    cause = AdapterError(Path("/srv/runs/my run/adapter_config.json"), " is damaged: ", Detail("byte 3 of /srv/x"))
    error = RequestError("The adapter 'a/b' cannot be used. ", cause, field="adapter", code="some_code")
    error.item = 2
    return error


def test_the_public_message_leaves_out_folders_and_details():
    start = "Item 2 of the batch: The adapter 'a/b' cannot be used. "
    error = nested_error()
    assert str(error) == start + "/srv/runs/my run/adapter_config.json is damaged: byte 3 of /srv/x"
    assert error.public_message == start + ".../adapter_config.json is damaged: the server's log has the details"


def test_an_error_crosses_between_processes_whole():
    error = nested_error()
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.public_message) == (str(error), error.public_message)
    assert (copy.field, copy.code, copy.item) == ("adapter", "some_code", 2)
