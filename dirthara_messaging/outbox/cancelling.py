"""Take back a message that is still waiting, in the caller's transaction."""

from typing import overload
from uuid import UUID

from ..codec.keys import Key
from ..context import current_tenant
from ..exceptions import InvalidOption, dotted
from ..registry import get_catalog
from ..store import Store
from ..store.cancel import cancel_by_id, cancel_by_key
from ..store.databases import open_transaction
from . import options
from .publisher import outbox_destination
from .recording import recorders
from .writer import replaceable, require_enabled

_USAGE = "Pass the id that outbox.publish() returned, or a message's class and replace_key=."


@overload
def cancel(message: str | UUID, /, *, using: str | None = None) -> bool: ...
@overload
def cancel(message: type, /, *, replace_key: Key, using: str | None = None) -> bool: ...
def cancel(message: str | UUID | type, /, *, replace_key: Key | None = None, using: str | None = None) -> bool:
    """Remove the waiting message with this id, or of this class and replace_key. Return whether there was one."""
    catalog = get_catalog()
    require_enabled(catalog)
    if not isinstance(message, type):
        message_id = _message_id(message)
        if replace_key is not None:
            raise InvalidOption(f"cancel() takes no replace_key= with an id. {_USAGE}")
        store = Store(open_transaction(using))
        tenant = current_tenant(store.connection)
        if recorders:
            return recorders[-1].cancel(id=message_id, tenant=tenant)
        return cancel_by_id(store, message_id, tenant)

    if replace_key is None:
        raise InvalidOption(f"cancel() needs the replace_key= that the {dotted(message)} was published with.")
    text = options.replace_key_text(replace_key)
    if message not in catalog.routes:
        raise InvalidOption(
            f'{dotted(message)} is not in "ROUTES", so it has no replace_key. Cancel an event by its id.'
        )
    outbox_destination(catalog.routes[message], message)
    store = Store(open_transaction(using))
    which = replaceable(catalog, store, message, text, current_tenant(store.connection))
    if recorders:
        return recorders[-1].cancel(type=message, replace_key=text, tenant=which.tenant)
    return cancel_by_key(store, which)


def _message_id(value: object) -> str:
    if not isinstance(value, str | UUID):
        raise InvalidOption(f"cancel() was given a {dotted(type(value))}. {_USAGE}")
    try:
        return str(UUID(str(value).strip().lower()))
    except ValueError:
        raise InvalidOption(f"cancel() was given text that is no message id. {_USAGE}") from None
