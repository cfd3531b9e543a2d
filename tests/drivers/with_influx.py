"""InfluxData's Python clients, for versions 1 and 2, against the node at HTTP_ADDRESS."""

import os
import unittest

import influxdb
import influxdb_client
from influxdb.exceptions import InfluxDBClientError
from influxdb_client.client.write_api import SYNCHRONOUS
from influxdb_client.rest import ApiException

ADDRESS = os.environ["HTTP_ADDRESS"]
USER, PASSWORD = os.environ["SONDE_USER"], os.environ["SONDE_PASSWORD"]
NOON = 1_718_452_800


class Clients(unittest.TestCase):
    def test_version_1(self):
        host, port = ADDRESS.split(":")
        client = influxdb.InfluxDBClient(host, int(port), USER, PASSWORD, "telegraf", gzip=True)
        self.assertTrue(client.ping().startswith("1.8"))
        client.create_database("telegraf")
        point = {"measurement": "cpu", "tags": {"host": "a b"}, "time": NOON, "fields": {"idle": 97.5}}
        self.assertTrue(client.write_points([point], time_precision="s"))
        self.assertIn({"name": "telegraf"}, client.get_list_database())
        with self.assertRaisesRegex(InfluxDBClientError, "400.*partial write"):
            client.write_points(["disk used=1 1", "disk used="], protocol="line")

    def test_version_2(self):
        with influxdb_client.InfluxDBClient(f"http://{ADDRESS}", f"{USER}:{PASSWORD}", org="-", enable_gzip=True) as client:
            self.assertTrue(client.ping())
            point = influxdb_client.Point("cpu").tag("host", "a b").field("cores", 4).field("state", "on")
            client.write_api(SYNCHRONOUS).write("telegraf", record=point.time(NOON * 1000, "ms"))
            with client.write_api() as batches:
                batches.write("telegraf", record=[f"mem free={n}i {NOON * 10**9 + n}" for n in range(5000)])

    def test_a_wrong_token(self):
        client = influxdb_client.InfluxDBClient(f"http://{ADDRESS}", f"{USER}:wrong", org="-")
        with client, self.assertRaises(ApiException) as caught:
            client.write_api(SYNCHRONOUS).write("telegraf", record="cpu idle=1")
        self.assertEqual(caught.exception.status, 401)
        self.assertIn("password", caught.exception.message)


if __name__ == "__main__":
    unittest.main()
