"""Which databases have an outbox, and which of them the caller is writing to."""

from django.apps import apps
from django.db import connections, router

from .. import compat
from ..conf import Settings, from_settings, get_settings
from ..conf.problems import suggest
from ..exceptions import ConfigurationError, InvalidOption, TransactionRequired
from ..schema import APP_LABEL
from .dialects import Connection


def require_installed() -> None:
    if not apps.is_installed(APP_LABEL):
        raise ConfigurationError(f'Add "{APP_LABEL}" to INSTALLED_APPS.')


@from_settings
def outbox_aliases() -> tuple[str, ...]:
    require_installed()
    return aliases_in(get_settings())


def aliases_in(settings: Settings) -> tuple[str, ...]:
    return settings.databases or (router.db_for_write(apps.get_model(APP_LABEL, "OutboxMessage")),)


def require_outbox_alias(alias: str) -> str:
    if alias not in outbox_aliases():
        raise InvalidOption(
            f'The database "{alias}" has no outbox. {suggest(alias, outbox_aliases())}'
            ' The databases with one are listed in DIRTHARA_MESSAGING["DATABASES"].'
        )
    return alias


def open_transaction(using: str | None) -> Connection:
    """The connection whose transaction a message joins."""
    aliases = outbox_aliases() if using is None else (require_outbox_alias(using),)
    found = [connection for alias in aliases if compat.in_transaction(connection := connections[alias])]
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(f'"{connection.alias}"' for connection in found)
        raise TransactionRequired(f"Transactions are open on {names}. Choose one with outbox.publish(..., using=).")
    argument = "" if aliases[0] == "default" else f'using="{aliases[0]}"'
    remedy = _how_to_get_a_transaction(f"`with transaction.atomic({argument}):`")
    raise TransactionRequired(f"No transaction is open on an outbox database ({', '.join(aliases)}). {remedy}")


def _how_to_get_a_transaction(block: str) -> str:
    if compat.in_commit_hook():
        return (
            "An on_commit hook runs after the commit. Publish inside the transaction itself, with no on_commit():"
            " the message is sent only if that commits."
        )
    if (saved := compat.instance_being_saved()) is not None:
        return (
            f"{saved._meta.label} is being saved in autocommit, so its row commits before post_save is sent."
            f" Put {block} around the call of save() or create(), or in the model's own save()."
            " A transaction inside the signal's receiver would not include the row."
        )
    return f"Publish inside {block}, together with the writes that the message is about."
