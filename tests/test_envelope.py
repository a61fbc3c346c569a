import uuid

from dirthara_messaging.envelope import derived_message_id


def test_a_derived_id_is_the_uuid5_of_its_parts():
    namespace = uuid.UUID("0b1f5c0e-7f5e-4a0c-9d58-6f1d2a9c3e47")
    for number in range(100, 300):
        assert derived_message_id("é", str(number)) == str(uuid.uuid5(namespace, f"1:é3:{number}"))
