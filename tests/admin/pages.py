"""Addresses, and an operator's moves through Django's test client."""

from django.contrib.auth.models import Permission, User
from django.test import Client

from dirthara_messaging.admin import OutboxMessageAdmin

LIST = "/admin/dirthara_messaging/outboxmessage/"
OVERVIEW = f"{LIST}overview/"


def row_url(row, page="change"):
    return f"{LIST}{row.pk}/{page}/"


def staff_client(*codenames):
    user = User.objects.create_user("-".join(["staff", *codenames])[:150], is_staff=True)
    user.user_permissions.set([Permission.objects.get(codename=codename) for codename in codenames])
    client = Client()
    client.force_login(user)
    return client


def changelist(client, url=LIST, **parameters):
    response = client.get(url, parameters or None)
    assert response.status_code == 200
    return response.context["cl"]


def listed(client, url=LIST, **parameters):
    """The ids on every page, in order."""
    page = changelist(client, url, **parameters)
    assert page.problem == ""
    return [row.pk for row in page.result_list] + (listed(client, LIST + page.next_url) if page.next_url else [])


def act(client, action, *rows, query="", **fields):
    """On these rows, or with none on all that the query matches."""
    selection = {"_selected_action": [row.pk for row in rows] or [0], "select_across": int(not rows)}
    return client.post(f"{LIST}?{query}", {"action": action, "index": 0, **selection, **fields}, follow=True)


def confirm(client, question):
    fields = {}
    for name, value in question.context["fields"]:
        fields.setdefault(name, []).append(value)
    return client.post(question.wsgi_request.get_full_path(), fields, follow=True)


def said(response):
    return [str(message) for message in response.context["messages"]]


def restrict_admin(monkeypatch, **excluded):
    unrestricted = OutboxMessageAdmin.get_queryset
    monkeypatch.setattr(OutboxMessageAdmin, "get_queryset", lambda *given: unrestricted(*given).exclude(**excluded))
