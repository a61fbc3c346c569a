from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """Goes to a local handler, which writes an Effect and then follows the script."""

    number: int
    script: str = ""


@dataclass(frozen=True)
class Parcel:
    """Goes to ScriptedTransport, which follows the script and then records the arrival."""

    number: int
    script: str = ""
