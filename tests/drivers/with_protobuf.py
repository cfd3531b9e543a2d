"""Sends Protobuf with Confluent's serializer, and prints the id that it gave the schema.

    with_protobuf.py BROKERS DESCRIPTOR_SET
"""

import sys
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
)

pool = descriptor_pool.DescriptorPool()
for file in descriptor_pb2.FileDescriptorSet.FromString(Path(sys.argv[2]).read_bytes()).file:
    pool.Add(file)
registry = SchemaRegistryClient.new_client({"url": "mock://"})
producer = Producer({"bootstrap.servers": sys.argv[1]})


def serialize(name, fields):
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
    message = json_format.ParseDict(fields, kind())
    context = SerializationContext("framed", MessageField.VALUE)
    return ProtobufSerializer(kind, registry)(message, context), message.SerializeToString()


framed, bare = serialize(
    "plant.Reading",
    {"device_id": "a", "time": "2024-06-15T12:00:00.000000005Z", "t": 21.3, "state": "ON",
     "place": {"floor": 2}, "total": "18446744073709551615", "labels": {"b": "2", "a": "1"}},
)
nested, _ = serialize("plant.Gateway.Status", {"device_id": "g", "time": "2024-06-15T13:00:00Z"})
for topic, value in [("framed", framed), ("framed", nested), ("framed", framed[:-1]), ("bare", bare)]:
    producer.produce(topic, value)
assert producer.flush(600) == 0
print(*{int.from_bytes(value[1:5], "big") for value in (framed, nested)})
