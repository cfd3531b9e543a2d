"""pymongo against the server at MONGO_URI, which has two shards. tests/e2e/drivers.rs runs it."""

import os
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from bson import Int64, MaxKey, MinKey, ObjectId, encode
from bson.raw_bson import RawBSONDocument
from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.errors import BulkWriteError, ConfigurationError, OperationFailure

START = datetime(2024, 6, 15, tzinfo=UTC)
TIMESERIES = {"timeField": "ts", "metaField": "sensor"}


def readings(count):
    return [
        {"sensor": f"s{n % 4}", "ts": START + timedelta(minutes=n), "n": n} for n in range(count)
    ]


class Case(unittest.TestCase):
    def setUp(self):
        self.client = MongoClient(os.environ["MONGO_URI"], tz_aware=True)
        self.addCleanup(self.client.close)
        self.db = self.client[self.id().split(".")[-1][:60]]
        self.admin = self.client.admin

    def series(self, count):
        collection = self.db.create_collection("readings", timeseries=TIMESERIES)
        if count:
            collection.insert_many(readings(count))
        return collection

    def refused(self, code, call, *arguments, **options):
        with self.assertRaises(OperationFailure) as caught:
            call(*arguments, **options)
        self.assertEqual(caught.exception.code, code, caught.exception)
        return str(caught.exception)


class Reads(Case):
    def test_find(self):
        series = self.series(300)
        found = series.find({"sensor": "s1"}, {"n": 1, "_id": 0}).sort("ts", -1).skip(1).limit(2)
        self.assertEqual(list(found), [{"n": 293}, {"n": 289}])
        self.assertIsInstance(series.find_one()["_id"], ObjectId)
        self.assertEqual([it["n"] for it in series.find(batch_size=7).sort("n")], list(range(300)))
        self.assertEqual(series.count_documents({"n": {"$lt": 10}}), 10)
        self.assertEqual(series.estimated_document_count(), 300)
        self.assertEqual(self.db.command("count", "readings", skip=298, limit=5)["n"], 2)
        self.assertEqual(self.db.missing.estimated_document_count(), 0)
        self.assertEqual(list(self.db.missing.find()), [])
        above = [{"$match": {"$expr": {"$gte": ["$n", "$$least"]}}}, {"$count": "n"}]
        self.assertEqual(list(series.aggregate(above, let={"least": 290})), [{"n": 10}])
        self.assertEqual(list(self.db.aggregate([{"$documents": [{"a": 1}]}])), [{"a": 1}])

    def test_slices(self):
        self.db.c.insert_one({"_id": 1, "a": [1, 2, 3], "b": 2, "c": 3})
        for projection, expected in [
            ({"a": {"$slice": -1}}, {"_id": 1, "a": [3], "b": 2, "c": 3}),
            ({"a": {"$slice": [1, 1]}, "b": 1}, {"_id": 1, "a": [2], "b": 2}),
            ({"a": {"$slice": 1}, "b": 0}, {"_id": 1, "a": [1], "c": 3}),
            ({"b": {"$slice": 1}, "z": {"$slice": 1}, "a": 0, "_id": 0}, {"b": 2, "c": 3}),
        ]:
            self.assertEqual(self.db.c.find_one({}, projection), expected)

    def test_distinct(self):
        values = [1, [1, 2, [3]], [], None, {"b": 4}, [{"b": [5, None]}, {}, [{"b": 6}]]]
        self.db.c.insert_many([{"a": value} for value in values] + [{"z": 0}])
        self.assertEqual(self.db.c.distinct("a.b"), [None, 4, 5])
        self.assertEqual(self.db.c.distinct("a", {"a": 1}), [1, 2, [3]])
        self.assertEqual(self.db.c.distinct("z"), [0])
        self.assertEqual(self.db.c.distinct("a", {"a": []}), [])
        self.assertEqual(self.series(9).distinct("sensor"), ["s0", "s1", "s2", "s3"])

    def test_documents_that_look_like_extended_json_come_back_as_they_went(self):
        document = {"_id": 1, "a": {"$numberLong": "1"}, "b": {"$oid": "x"}, "c": Int64(1)}
        self.db.c.insert_one(document)
        self.assertEqual(repr(self.db.c.find_one()), repr(document))

    def test_a_cursor_serves_any_connection_until_it_is_killed(self):
        self.series(10)
        first = self.db.command("find", "readings", batchSize=2)["cursor"]
        with MongoClient(os.environ["MONGO_URI"]) as other:
            more = {"getMore": first["id"], "collection": "readings", "batchSize": 3}
            batch = other[self.db.name].command(more)["cursor"]["nextBatch"]
        self.assertEqual(len(batch), 3)
        killed = self.db.command("killCursors", "readings", cursors=[first["id"]])
        self.assertEqual(killed["cursorsKilled"], [first["id"]])
        self.refused(43, self.db.command, more)

    def test_batches_stay_under_16_mib(self):
        self.db.c.insert_many([{"_id": n} for n in range(3)])

        def wide(fields, **options):
            copies, text = {f"f{n}": "$$text" for n in range(fields)}, {"text": "x" * (1 << 20)}
            return self.db.command("find", "c", projection=copies, let=text, **options)["cursor"]

        self.assertEqual([it["_id"] for it in wide(6, singleBatch=True)["firstBatch"]], [0, 1])
        cursor = wide(6)
        rest = self.db.command("getMore", cursor["id"], collection="c")["cursor"]
        self.assertEqual([it["_id"] for it in cursor["firstBatch"] + rest["nextBatch"]], [0, 1])
        self.refused(10334, wide, 17)


class SondeReads(Case):
    def test_explain(self):
        plan = self.series(20).find({"sensor": "s1"}).explain()
        self.assertEqual((plan["targeted"], plan["rowsReturned"]), (True, 5))
        plan = self.db.command("aggregate", "readings", pipeline=[{"$count": "n"}], explain=True)
        self.assertEqual(len(plan["shards"]), 2)

    def test_a_time_limit_counts_only_waiting(self):
        series = self.series(2500)
        slow = [{"$set": {"sum": {"$sum": {"$range": ["$n", 200_000]}}}}, {"$sort": {"sum": 1}}]
        self.refused(50, series.aggregate, slow, maxTimeMS=20)
        patient = series.find(max_time_ms=3000, batch_size=1000)
        next(patient)
        time.sleep(3.1)
        self.assertEqual(len(list(patient)), 2499)

    def test_a_secondary_preference_is_served(self):
        series = self.series(5).with_options(read_preference=ReadPreference.SECONDARY_PREFERRED)
        self.assertEqual(series.count_documents({}), 5)

    def test_what_would_change_the_answer_is_refused(self):
        series = self.series(1)
        self.assertIn("no such command: 'mapReduce'", self.refused(59, self.db.command, "mapReduce"))
        self.refused(72, series.find_one, collation={"locale": "fr"})
        self.assertIsNotNone(series.find_one(collation={"locale": "simple"}))
        self.refused(72, series.find_one, sort=[("$natural", -1)])
        self.refused(72, self.db.command, "find", "readings", tailable=True)
        self.refused(72, self.db.command, "find", "readings", readConcern={"level": "snapshot"})
        self.refused(40415, self.db.command, "find", "readings", novelty=1)
        self.refused(14, self.db.command, "find", "readings", filter=1)
        self.refused(2, self.db.command, "find", "readings", limit=-1)
        self.refused(73, self.db.command, "find", 1)
        self.refused(20, self.db.command, "find", "readings", txnNumber=Int64(1))
        self.refused(40324, series.aggregate, [{"$grup": {}}])
        with self.assertRaises(ConfigurationError), self.client.start_session() as session:
            series.find_one(session=session)


class Writes(Case):
    def test_text_that_is_not_utf8_fails_its_document_alone(self):
        documents = [{"_id": n, "sensor": "s", "ts": START, "note": f"n{n}"} for n in range(3)]
        raw = [RawBSONDocument(encode(it).replace(b"n1\0", b"n\xff\0")) for it in documents]
        for collection in [self.db.plain, self.series(0)]:
            for ordered, stored in [(True, 1), (False, 2)]:
                collection.delete_many({})
                reply = self.db.command("insert", collection.name, documents=raw, ordered=ordered, check=False)
                self.assertEqual((reply["n"], [it["index"] for it in reply["writeErrors"]]), (stored, [1]))
                self.assertIn("UTF-8", reply["writeErrors"][0]["errmsg"])
        self.refused(22, self.db.command, "find", "plain", filter=raw[1])

    def test_a_reading_that_is_sent_again_counts_once_and_keeps_its_id(self):
        series = self.series(8)
        before = list(series.find())
        series.insert_many(readings(8))
        self.assertEqual(list(series.find()), before)

    def test_a_device_may_be_a_document(self):
        series, sensor = self.series(0), {"site": "a", "id": 7}
        series.insert_one({"sensor": sensor, "ts": START})
        self.assertEqual(series.find_one({"sensor.id": 7})["sensor"], sensor)

    def test_an_insert_may_hold_its_documents_in_the_command(self):
        series = self.series(0)
        reply = self.db.command("insert", "readings", documents=[*readings(3), {}], ordered=False)
        self.assertEqual((reply["n"], [it["index"] for it in reply["writeErrors"]]), (3, [3]))
        self.assertEqual(series.count_documents({}), 3)
        self.refused(16, self.db.command, "insert", "readings", documents=[])

    def test_an_ordered_insert_stops_at_the_first_bad_reading(self):
        series = self.series(0)
        for ordered, stored, failed in [(True, 2, [2]), (False, 4, [2, 4])]:
            batch = readings(6)
            del batch[2]["ts"]
            batch[4]["sensor"] = ["a", "b"]
            with self.assertRaises(BulkWriteError) as caught:
                series.insert_many(batch, ordered=ordered)
            details = caught.exception.details
            self.assertEqual([it["index"] for it in details["writeErrors"]], failed)
            self.assertEqual((details["nInserted"], series.count_documents({})), (stored, stored))

    def test_write_concerns(self):
        def under(w):
            return self.db.c.with_options(write_concern=WriteConcern(w=w))

        for w in [0, 1, "majority"]:
            under(w).insert_one({"_id": w})
        # The one connection serves its messages in order.
        self.assertEqual(self.db.c.count_documents({}), 3)
        self.refused(100, under(2).insert_one, {})
        self.refused(79, under("east").insert_one, {})


class Collections(Case):
    def test_only_a_time_series_collection_sorts_its_fields(self):
        reading = {"_id": 1, "z": {"y": 1, "x": 2}, "sensor": "a", "b": 2, "ts": START}
        series = self.series(0)
        self.db.command("create", "restored", **series.options())
        self.db.command("create", "other", readings={"deviceFields": ["sensor"], "timeField": "ts"})
        in_order = ["ts", "sensor", "_id", "b", "z"]
        for name, fields in [("readings", in_order), ("restored", in_order), ("other", [*reading])]:
            self.db[name].insert_one(reading)
            found = self.db[name].find_one()
            self.assertEqual((list(found), list(found["z"])), (fields, ["y", "x"]))

    def test_creating_listing_and_dropping(self):
        series = self.series(4)
        self.db.plain.insert_one({})
        self.assertEqual(self.db.list_collection_names(), ["plain", "readings"])
        self.assertEqual(self.db.list_collection_names(filter={"name": {"$regex": "^p"}}), ["plain"])
        self.assertEqual(series.options()["readings"]["deviceFields"], ["sensor"])
        self.db.command("create", "readings", timeseries=TIMESERIES)
        self.refused(48, self.db.command, "create", "readings")
        self.assertEqual(self.db.command("collStats", "readings")["count"], 4)
        self.assertEqual(self.db.command("dbStats")["objects"], 5)
        stats = [{"$collStats": {"storageStats": {}}}, {"$project": {"n": "$storageStats.count"}}]
        self.assertEqual(sum(it["n"] for it in series.aggregate(stats)), 4)
        self.assertEqual(len(list(self.client.list_databases(filter={"name": self.db.name}))), 1)
        series.drop()
        series.drop()
        self.assertIn(self.db.name, self.client.list_database_names())
        self.client.drop_database(self.db)
        self.assertNotIn(self.db.name, self.client.list_database_names())

    def test_promises_are_kept_or_refused(self):
        create, series = self.db.create_collection, self.series(0)
        self.refused(72, create, "a", expireAfterSeconds=60)
        brief = create("brief", timeseries=TIMESERIES, expireAfterSeconds=60)
        self.assertEqual(brief.options()["expireAfterSeconds"], 60)
        self.assertIn("expired", self.refused(2, brief.insert_one, {"sensor": 1, "ts": 1718452800}))
        brief.drop()
        self.refused(72, self.db["system.buckets.readings"].insert_one, {})
        self.refused(72, create, "a", capped=True, size=1000)
        self.refused(72, create, "a", validator={"n": 1})
        series.drop_index(series.create_index("n"))
        self.refused(67, series.create_index, [("ts", -1), ("sensor", 1)], unique=True)
        self.refused(67, series.create_index, "sensor", unique=True)
        self.refused(67, series.create_index, "ts", expireAfterSeconds=0)
        self.refused(67, self.db.a.create_index, "email", unique=True)
        self.assertEqual(self.db.list_collection_names(), ["readings"])
        self.db.a.create_index("email")
        self.assertEqual(list(self.db.a.index_information()), ["_id_"])
        self.refused(72, self.db.a.drop_index, "_id_")

    def test_first_calls(self):
        self.assertTrue(self.client.is_mongos)
        self.assertEqual(self.client.server_info()["versionArray"], [7, 0, 0, 0])
        parameter = self.admin.command("getParameter", featureCompatibilityVersion=1)
        self.assertEqual(parameter["featureCompatibilityVersion"], {"version": "7.0"})
        for command in ["ping", "connectionStatus", "hostInfo", "serverStatus", "getCmdLineOpts"]:
            self.assertEqual(self.admin.command(command)["ok"], 1)


class Sharding(Case):
    def test_what_the_shell_reads_for_its_status(self):
        config = self.client.config
        self.assertIsNotNone(config.version.find_one())
        for command, stopped in [("balancerStop", True), ("balancerStart", False)]:
            self.client.admin.command(command)
            self.assertEqual(config.settings.find_one({"_id": "balancer"})["stopped"], stopped)
        series = self.series(40)
        parts = list(series.aggregate([{"$collStats": {"storageStats": {}}}]))
        self.assertEqual({it["shard"] for it in parts}, set(config.chunks.distinct("shard", {"ns": series.full_name})))
        self.assertEqual(sum(it["storageStats"]["count"] for it in parts), 40)

    def test_every_key_makes_a_readings_collection(self):
        self.admin.command("enableSharding", self.db.name)
        for n, (key, devices, when) in enumerate(
            [
                ({"sensor": 1, "ts": 1}, ["sensor"], "ts"),
                ({"sensor": 1}, ["sensor"], "at"),
                ({"sensor": "hashed"}, ["sensor"], "ts"),
                ({"ts": 1}, ["sensor"], "ts"),
                ({"at": "hashed"}, ["sensor"], "at"),
                ({"region": 1, "sensor": 1, "at": 1}, ["region", "sensor"], "at"),
            ]
        ):
            collection = self.db[f"c{n}"]
            if n % 2:
                self.db.create_collection(collection.name)
            self.admin.command("shardCollection", collection.full_name, key=key)
            for _ in range(2):
                collection.insert_one({"region": "eu", "sensor": "a", when: START})
            self.assertEqual(collection.count_documents({when: START}), 1)
            self.assertEqual(list(next(collection.list_indexes())["key"]), [*devices, when])
            sharded = self.client.config["collections"].find_one({"_id": collection.full_name})
            self.assertEqual(sharded["key"], key)
            self.admin.command("shardCollection", collection.full_name, key=key)

    def test_a_key_that_cannot_be_had_is_refused(self):
        def shard(name, key):
            return self.admin.command("shardCollection", f"{self.db.name}.{name}", key=key)

        self.db.full.insert_one({})
        self.assertIn("not empty", self.refused(20, shard, "full", {"sensor": 1}))
        self.refused(2, shard, "a", {"_id": "hashed"})
        self.refused(2, shard, "a", {"sensor": -1})
        shard("a", {"ts": 1})
        self.assertIn("timeseries", self.refused(2, self.db.a.insert_one, {"ts": START, "x": 1}))

    def test_named_fields_are_not_replaced_by_the_first_insert(self):
        self.db.command("create", "a", readings={"shardKey": {"deviceId": 1}})
        self.refused(2, self.db.a.insert_one, {"deviceId": 1, "installed": START})

    def test_an_insert_that_races_with_sharding_is_kept(self):
        def shard(name):
            try:
                self.admin.command("shardCollection", name, key={"sensor": 1, "ts": 1})
            except OperationFailure as failure:
                self.assertIn("not empty", str(failure))

        with ThreadPoolExecutor(1) as pool:
            for n in range(40):
                collection = self.db.create_collection(f"c{n}")
                sharding = pool.submit(shard, collection.full_name)
                time.sleep(n / 4000)
                collection.insert_one({"sensor": "a", "ts": START})
                sharding.result()
                self.assertEqual(collection.count_documents({}), 1)

    def test_splitting_and_moving(self):
        self.admin.command("balancerStop")
        self.assertEqual(self.admin.command("balancerStatus")["mode"], "off")
        self.assertEqual([it["_id"] for it in self.admin.command("listShards")["shards"]], ["0", "1"])
        series = self.series(40)
        name = series.full_name

        def owners():
            chunks = self.client.config.chunks.find({"ns": name})
            return [(it["min"]["sensor"], it["shard"]) for it in chunks]

        whole = {"min": {"sensor": MinKey()}, "max": {"sensor": MaxKey()}}
        self.admin.command("moveRange", name, toShard="0", **whole)
        self.admin.command("split", name, middle={"sensor": "s3"})
        self.admin.command("moveChunk", name, find={"sensor": "s3"}, to="1")
        self.assertEqual(owners(), [(MinKey(), "0"), ("s2", "0"), ("s3", "1")])
        self.refused(70, self.admin.command, "moveChunk", name, find={"sensor": "s3"}, to="9")
        self.assertEqual(series.count_documents({}), 40)


class Zones(Case):
    """Against a server whose shard 1 is in the zone eu."""

    def test_pinning_and_unpinning(self):
        name = self.series(0).full_name
        self.admin.command("addShardToZone", "1", zone="eu")
        self.refused(72, self.admin.command, "addShardToZone", "0", zone="eu")

        def pin(low, high, zone):
            bounds = {"min": {"sensor": low}, "max": {"sensor": high}}
            self.admin.command("updateZoneKeyRange", name, zone=zone, **bounds)

        pin("s1", "s3", "eu")
        self.db.readings.insert_many(readings(8))
        self.assertEqual(self.db.readings.find({"sensor": "s2"}).explain()["shards"], [1])
        pin("s2", "s3", None)
        ranges = [(it["min"]["sensor"], it["max"]["sensor"]) for it in self.client.config.tags.find()]
        self.assertEqual(ranges, [("s1", "s2")])


if __name__ == "__main__":
    unittest.main()
