"""Stand-ins for a card processor and a mail server, each with one way to fail."""

import logging
from decimal import Decimal

logger = logging.getLogger(__name__)

CARD_LIMIT = Decimal(500)
GREYLISTING_DOMAIN = "greylist.example"


class CardDeclined(Exception):
    pass


class MailDeferred(Exception):
    pass


def charge_card(amount: Decimal) -> None:
    if amount > CARD_LIMIT:
        raise CardDeclined(f"The card was declined: {amount} is over its limit of {CARD_LIMIT}.")


def send_mail(address: str, subject: str, attempt: int) -> None:
    if attempt == 1 and address.lower().endswith(f"@{GREYLISTING_DOMAIN}"):
        raise MailDeferred("451 greylisted, try again later")
    logger.info("Mailed: %s", subject)
