"""The flags that give a running server its keys."""

from typing import Annotated, TypeAlias

import typer

ApiKey: TypeAlias = Annotated[
    str | None, typer.Option(envvar="LORAKIT_API_KEY", help="The key for the server at --url.")
]
AdminKey: TypeAlias = Annotated[
    str | None, typer.Option(envvar="LORAKIT_ADMIN_KEY", help="Its key for loading, unloading and traces.")
]
