"""pymongo against a server with TLS and --auth. tests/e2e/access runs it."""

import json
import os
import subprocess
import unittest

from bson import Int64
from pymongo import MongoClient
from pymongo.errors import OperationFailure

UNAUTHORIZED = 13
AUTHENTICATION_FAILED = 18
CURSOR_NOT_FOUND = 43


def sonde(*words):
    subprocess.run([os.environ["SONDE_BIN"], *words], check=True, capture_output=True)


def code(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except OperationFailure as failure:
        return failure.code
    return None


class Case(unittest.TestCase):
    def connect(self, user, **options):
        if user:
            options = {"username": user, "password": f"{user}: pässword", **options}
        address, authority = os.environ["MONGO_ADDRESS"], os.environ["SONDE_TLS_CA"]
        client = MongoClient(address, tlsCAFile=authority, **options)
        self.addCleanup(client.close)
        return client


class Walk(Case):
    def test_every_command(self):
        steps = json.loads(os.environ["WALK"])
        users = {user for step in steps for user in [*step["refused"], step["enough"]]}
        clients = {user: self.connect(user) for user in users}

        def send(user, name):
            if name.lower() == "shardcollection":
                return code(clients[user].other.command, name, "plant.readings")
            if name.lower() == "enablesharding":
                return code(clients[user].other.command, name, "plant")
            return code(clients[user].plant.command, name, "readings")

        for step in steps:
            for user in step["refused"]:
                self.assertEqual(send(user, step["name"]), UNAUTHORIZED, (step, user))
        for step in steps:
            self.assertNotEqual(send(step["enough"], step["name"]), UNAUTHORIZED, step)


class Rights(Case):
    def test_a_wrong_password_and_an_unknown_user_fail_alike(self):
        for client in (
            self.connect("reader", password="wrong"),
            self.connect("nobody"),
            self.connect("reader", authMechanism="SCRAM-SHA-1"),
        ):
            self.assertEqual(code(client.plant.readings.find_one), AUTHENTICATION_FAILED)

    def test_other_databases_are_out_of_sight(self):
        reader = self.connect("reader", authSource="plant")
        self.assertEqual(reader.list_database_names(), ["plant"])
        listed = reader.list_databases(filter={"name": {"$ne": "x"}})
        self.assertEqual([database["name"] for database in listed], ["plant"])
        self.assertEqual(code(reader.config.chunks.find_one), UNAUTHORIZED)
        self.assertIsNotNone(self.connect("admin").config.chunks.find_one())
        sonde("user", "grant", "reader", "config=read")
        self.assertEqual(code(reader.config.chunks.find_one), UNAUTHORIZED)
        out = [{"$documents": [{}]}, {"$out": {"db": "other", "coll": "copy"}}]
        self.assertEqual(code(reader.plant.aggregate, out), UNAUTHORIZED)

    def test_a_cursor_is_its_owners(self):
        writer, admin = self.connect("writer").plant, self.connect("admin").plant
        writer.notes.insert_many([{"text": "x" * 1000} for _ in range(500)])
        cursor = writer.notes.find(batch_size=2)
        next(cursor)
        number = Int64(cursor.cursor_id)
        more = code(admin.command, "getMore", number, collection="notes")
        self.assertEqual(more, CURSOR_NOT_FOUND)
        killed = admin.command("killCursors", "notes", cursors=[number])
        self.assertEqual(killed["cursorsKilled"], [])
        self.assertEqual(len(list(cursor)), 499)

    def test_changes_reach_an_open_connection(self):
        plant = self.connect("owner", maxPoolSize=1).plant
        plant.log.insert_one({})
        sonde("user", "grant", "owner", "plant=read")
        self.assertEqual(code(plant.log.insert_one, {}), UNAUTHORIZED)
        self.assertEqual(plant.log.count_documents({}), 1)
        sonde("user", "remove", "owner")
        self.assertEqual(code(plant.log.find_one), UNAUTHORIZED)


if __name__ == "__main__":
    unittest.main()
