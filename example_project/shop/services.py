"""Stand-ins for a card processor, a mail server and a courier, each with one way to fail."""

import logging
from decimal import Decimal

logger = logging.getLogger(__name__)

CARD_LIMIT = Decimal(500)
GREYLISTING_DOMAIN = "greylist.example"
TOO_HEAVY = "pot"


class CardDeclined(Exception):
    pass


class MailDeferred(Exception):
    pass


class CourierRefused(Exception):
    pass


def charge_card(amount: Decimal) -> None:
    if amount > CARD_LIMIT:
        raise CardDeclined(f"The card was declined: {amount} is over its limit of {CARD_LIMIT}.")


def refund_card(amount: Decimal, *, idempotency_key: str) -> None:
    """A real processor refunds once for each key, however often it is asked."""
    logger.info("Refunded %s under %s", amount, idempotency_key)


def book_courier(product: str, *, idempotency_key: str) -> None:
    if product == TOO_HEAVY:
        raise CourierRefused("no van can take this parcel")
    logger.info("Booked a courier under %s", idempotency_key)


def send_mail(address: str, subject: str, attempt: int) -> None:
    if attempt == 1 and address.lower().endswith(f"@{GREYLISTING_DOMAIN}"):
        raise MailDeferred("451 greylisted, try again later")
    logger.info("Mailed: %s", subject)
