"""Turn the raw setting into Settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from django.conf import settings as django_settings

from .. import compat
from ..exceptions import dotted
from ..schema import LOCAL, MAX_NAME_LENGTH, MAX_VERSION, PROJECTION_PREFIX, SOURCE_PREFIX
from . import values
from .problems import Mistake, Problems, suggest
from .settings import DestinationSettings, Idempotency, Policy, Readiness, Route, Settings, Source, url_password

Place = tuple[str, ...]
Readers = Mapping[str, values.Reader[Any]]

OTHER_EVENTS = "*"
short_name = values.word(100)
_type_name = values.word(MAX_NAME_LENGTH)

POLICY: Readers = {
    "RETRY_SCHEDULE": values.several(values.seconds()),
    "LEASE_SECONDS": values.seconds(0.5),
    "SEND_TIMEOUT": values.seconds(0.1),
    "BATCH_SIZE": values.whole(1, 10_000),
    "CONCURRENCY": values.whole(1, 1_000),
    "POLL_SECONDS": values.seconds(0.01),
    "RETENTION_SECONDS": values.optional(values.seconds()),
    # Escaping can double a payload, and MariaDB takes statements of 16 MiB.
    "MAX_PAYLOAD_BYTES": values.whole(2, 7_000_000),
}
TOP: Readers = {
    **dict.fromkeys(("ROUTES", "EVENTS", "DESTINATIONS", "SOURCES", "CODECS"), values.mapping),
    "IDEMPOTENCY": values.mapping,
    "READINESS": values.mapping,
    **POLICY,
    "SERVICE": values.optional(values.text),
    "ENABLED": values.boolean,
    "ENVIRONMENT": values.optional(values.text),
    "DATABASES": values.optional(values.several(values.text)),
    "DEDUP_SECONDS": values.seconds(),
    "HISTORY_SECONDS": values.optional(values.seconds(60)),
    "MAX_CONNECTIONS": values.whole(4, 1_000),
    "MIDDLEWARE": values.several(values.reference),
    "TENANT": values.optional(values.reference),
}
ROUTE: Readers = {
    "TO": values.several(short_name),
    "NAME": _type_name,
    "VERSION": values.whole(1, MAX_VERSION),
    "KEY": values.optional(values.text),
    "ALIASES": values.several(_type_name),
    "UPCAST": values.optional(values.reference),
}
DESTINATION: Readers = {
    "TRANSPORT": values.builtin_or_reference,
    "PUBLISHER": values.reference,
    "OPTIONS": values.mapping,
    **POLICY,
}
SOURCE: Readers = {
    "TRANSPORT": values.builtin_or_reference,
    "OPTIONS": values.mapping,
    "TYPES": values.mapping,
    "DATABASE": values.text,
    "TENANT": values.optional(values.reference),
}
CODEC: Readers = {"ENCODE": values.reference, "DECODE": values.reference}
IDEMPOTENCY: Readers = {
    "STORE": values.builtin_or_reference,
    "OPTIONS": values.mapping,
    "TTL": values.seconds(0.001),
    "STRICT": values.boolean,
}
READINESS: Readers = {
    "MAX_DUE_SECONDS": values.optional(values.seconds()),
    "MAX_FAILED": values.optional(values.whole(0, 10_000)),
    "MAX_ATTEMPTS": values.optional(values.whole(0, 10_000)),
}


def label(reference: object) -> str:
    return reference if isinstance(reference, str) else dotted(reference)


def parse_settings(raw: object, problems: Problems) -> Settings:
    parser = _Parser(problems)
    top = parser.section(raw, TOP, ())
    policy = _take_policy(Policy(), top)
    destinations = {LOCAL: DestinationSettings(LOCAL, policy, transport=LOCAL)}
    for name, entry in top.pop("destinations", {}).items():
        destinations[name] = parser.destination(name, entry, policy)
    project = compat.settings_module().partition(".")[0]
    return Settings(
        service=top.pop("service", None) or project,
        environment=(top.pop("environment", None) or ("dev" if django_settings.DEBUG else "prod")).lower(),
        policy=policy,
        destinations=destinations,
        routes=parser.routes("ROUTES", top.pop("routes", {}), destinations),
        events=parser.routes("EVENTS", top.pop("events", {}), destinations),
        sources={name: parser.source(name, entry) for name, entry in top.pop("sources", {}).items()},
        codecs={
            cls: parser.section(entry, CODEC, ("CODECS", label(cls)), required=tuple(CODEC))
            for cls, entry in top.pop("codecs", {}).items()
        },
        idempotency=Idempotency(**parser.section(top.pop("idempotency", {}), IDEMPOTENCY, ("IDEMPOTENCY",))),
        readiness=Readiness(**parser.section(top.pop("readiness", {}), READINESS, ("READINESS",))),
        **top,
    )


def _take_policy(base: Policy, section: dict[str, Any]) -> Policy:
    return replace(base, **{key: section.pop(key) for key in map(str.lower, POLICY) if key in section})


class _Parser:
    def __init__(self, problems: Problems) -> None:
        self.report = problems.add

    def section(self, raw: object, readers: Readers, place: Place, required: Place = ()) -> dict[str, Any]:
        """The dict's readable values, under their keys in lower case."""
        if not isinstance(raw, Mapping):
            self.report(Mistake.BAD_VALUE, place, f"must be a dict with keys from: {', '.join(readers)}.")
            return {}
        section = {}
        for key, value in raw.items():
            if key not in readers:
                self.report(Mistake.UNKNOWN_KEY, (*place, key), f"is not a setting. {suggest(key, readers)}")
                continue
            try:
                section[key.lower()] = readers[key](value)
            except values.Expected as expected:
                self.report(Mistake.BAD_VALUE, (*place, key), f"must be {expected}.")
        for key in required:
            if key not in raw:
                self.report(Mistake.BAD_VALUE, place, f'needs the key "{key}".')
        return section

    def destination(self, name: str, raw: object, default: Policy) -> DestinationSettings:
        place = ("DESTINATIONS", name)
        if str(name).startswith(PROJECTION_PREFIX):
            # An entry for a projection only overrides its policy.
            return DestinationSettings(name, _take_policy(default, self.section(raw, POLICY, place)), transport=LOCAL)
        section = self._endpoint(raw, DESTINATION, place)
        policy = _take_policy(default, section)
        if name == LOCAL:
            if section.setdefault("transport", LOCAL) != LOCAL or "publisher" in section:
                self.report(Mistake.BAD_VALUE, place, "always runs handlers. Give this one another name.")
        elif isinstance(raw, Mapping) and ("TRANSPORT" in raw) == ("PUBLISHER" in raw):
            self.report(Mistake.BAD_VALUE, place, 'needs either "TRANSPORT" or "PUBLISHER".')
        elif str(name).startswith(SOURCE_PREFIX):
            self.report(Mistake.BAD_VALUE, place, f'starts with "{SOURCE_PREFIX}", which is reserved.')
        return DestinationSettings(name, policy, **section)

    def source(self, name: str, raw: object) -> Source:
        return Source(name, **self._endpoint(raw, SOURCE, ("SOURCES", name), required=("TRANSPORT",)))

    def _endpoint(self, raw: object, readers: Readers, place: Place, required: Place = ()) -> dict[str, Any]:
        name = place[-1]
        try:
            if short_name(name) != name:
                raise values.Expected("no spaces")
        except values.Expected as expected:
            self.report(Mistake.BAD_VALUE, place, f"needs a name of {expected}.")
        section = self.section(raw, readers, place, required)
        for key, value in section.get("options", {}).items():
            if url_password(value) and "secret" not in str(key).lower():
                self.report(
                    Mistake.EXPOSED_SECRET,
                    (*place, "OPTIONS", key),
                    f'holds a password, which debug pages and error mails would show. Name it "secret_{key}".',
                )
        return section

    def routes(
        self, setting: str, raw: Mapping[Any, Any], destinations: Mapping[str, DestinationSettings]
    ) -> dict[Any, Route]:
        routes = {}
        for cls, entry in raw.items():
            place = (setting, label(cls))
            readers = {"TO": ROUTE["TO"]} if cls == OTHER_EVENTS else ROUTE
            section = self.section(entry if isinstance(entry, Mapping) else {"TO": entry}, readers, place)
            route = Route(**section)
            if setting == "ROUTES" and len(route.to) != 1:
                self.report(
                    Mistake.BAD_VALUE,
                    place,
                    'needs one destination in "TO". For several, list it in "EVENTS".',
                )
                continue
            known = [name for name in dict.fromkeys(route.to) if self._accepts(name, place, destinations)]
            routes[cls] = replace(route, to=tuple(known))
        return routes

    def _accepts(self, name: str, place: Place, destinations: Mapping[str, DestinationSettings]) -> bool:
        if name.startswith(PROJECTION_PREFIX):
            complaint = "which gets its events through @projection_handler. Remove it here."
        elif name not in destinations:
            complaint = f'which is not in "DESTINATIONS". {suggest(name, destinations)}'
        elif place[0] == "EVENTS" and destinations[name].publisher:
            complaint = "a PUBLISHER, which has no outbox and takes no events. Give it a TRANSPORT."
        else:
            return True
        self.report(Mistake.UNKNOWN_DESTINATION, place, f'names "{name}", {complaint}')
        return False
