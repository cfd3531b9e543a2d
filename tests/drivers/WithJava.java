import static com.mongodb.client.model.Accumulators.sum;
import static com.mongodb.client.model.Aggregates.group;
import static com.mongodb.client.model.Aggregates.sort;
import static com.mongodb.client.model.Filters.eq;
import static com.mongodb.client.model.Sorts.ascending;
import static com.mongodb.client.model.Sorts.descending;

import com.mongodb.MongoCommandException;
import com.mongodb.ReadPreference;
import com.mongodb.WriteConcern;
import com.mongodb.client.MongoClients;
import com.mongodb.client.model.CreateCollectionOptions;
import com.mongodb.client.model.TimeSeriesOptions;
import java.util.ArrayList;
import java.util.Date;
import java.util.List;
import org.bson.Document;

/** The Java driver against the server at the URI that is given. tests/e2e/drivers.rs runs it. */
public class WithJava {
    public static void main(String[] arguments) {
        try (var client = MongoClients.create(arguments[0])) {
            var db = client.getDatabase("java");
            var timeseries = new TimeSeriesOptions("ts").metaField("sensor");
            db.createCollection("readings", new CreateCollectionOptions().timeSeriesOptions(timeseries));
            var readings = db.getCollection("readings").withWriteConcern(WriteConcern.MAJORITY);
            var batch = new ArrayList<Document>();
            for (int n = 0; n < 200; n++) {
                batch.add(new Document("sensor", "s" + n % 2).append("ts", new Date(n * 1000L)).append("n", n));
            }
            readings.insertMany(batch);

            expect(batch, readings.find().sort(ascending("n")).batchSize(30).into(new ArrayList<>()));
            expect(batch.get(198), readings.find(eq("sensor", "s0")).sort(descending("ts")).first());
            expect(200L, readings.withReadPreference(ReadPreference.nearest()).countDocuments());
            expect(200L, readings.estimatedDocumentCount());
            expect(List.of("s0", "s1"), readings.distinct("sensor", String.class).into(new ArrayList<>()));
            var sums = readings.aggregate(List.of(group("$sensor", sum("n", "$n")), sort(ascending("_id"))));
            expect(List.of(9900, 10000), sums.map(row -> row.get("n")).into(new ArrayList<>()));
            expect(List.of("readings"), db.listCollectionNames().into(new ArrayList<>()));
            try {
                db.runCommand(new Document("noSuchThing", 1));
                throw new AssertionError("an unknown command succeeded");
            } catch (MongoCommandException refusal) {
                expect("CommandNotFound", refusal.getErrorCodeName());
            }
        }
    }

    static void expect(Object expected, Object actual) {
        if (!expected.equals(actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
