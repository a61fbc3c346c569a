"""A small project on django-tenants. test_django_tenants.py runs scenarios.py in it."""
