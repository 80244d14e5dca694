import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Comparator;
import java.util.Optional;
import java.util.stream.Stream;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.DeserializationSchema;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.jdbc.JdbcExactlyOnceOptions;
import org.apache.flink.connector.jdbc.JdbcExecutionOptions;
import org.apache.flink.connector.jdbc.core.datastream.sink.JdbcSink;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.formats.json.JsonDeserializationSchema;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.postgresql.xa.PGXADataSource;

/** Flink in one JVM, with the JDBC sink in its exactly-once mode, which uses XA transactions. */
public class FlinkJob {
    public static class Order {
        public long id, user, cents, qty, ts;
        public String sku;
    }

    public static void main(String[] arguments) throws Exception {
        JsonNode job = new ObjectMapper().readTree(new File(arguments[0]));
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.getExecutionEnvironment(settings(job));
        if (job.get("sink").asText().equals("kafka")) {
            flink.fromSource(source(job, new SimpleStringSchema()), WatermarkStrategy.noWatermarks(), "kafka")
                    .sinkTo(copies(job));
        } else {
            KafkaSource<Order> orders = source(job, new JsonDeserializationSchema<>(Order.class));
            flink.fromSource(orders, WatermarkStrategy.noWatermarks(), "kafka")
                    .uid("source")
                    .filter(order -> order.cents > 0)
                    .sinkTo(sink(job))
                    .uid("sink");
        }
        flink.execute(job.get("name").asText());
    }

    static Configuration settings(JsonNode job) throws IOException {
        Path state = Files.createDirectories(Path.of(job.get("state").asText()));
        long interval = Math.round(1000 * job.at("/options/interval").asDouble());
        Configuration settings = new Configuration();
        settings.setString("parallelism.default", job.get("cores").asText());
        settings.setString("pipeline.object-reuse", "true");
        settings.setString("execution.checkpointing.interval", interval + " ms");
        settings.setString("execution.checkpointing.dir", state.toUri().toString());
        settings.setString("execution.checkpointing.externalized-checkpoint-retention", "RETAIN_ON_CANCELLATION");
        // A failure should end the run, not be retried until it times out.
        settings.setString("restart-strategy.type", "none");
        settings.setString("io.tmp.dirs", state.getParent().toString());
        for (String key : new String[] {"rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"}) {
            settings.setString(key, "127.0.0.1");
        }
        lastCheckpoint(state).ifPresent(path -> settings.setString("execution.state-recovery.path", path));
        return settings;
    }

    static Optional<String> lastCheckpoint(Path state) throws IOException {
        try (Stream<Path> files = Files.walk(state)) {
            return files.filter(file -> file.endsWith("_metadata"))
                    .max(Comparator.comparingLong(file -> file.toFile().lastModified()))
                    .map(file -> file.getParent().toUri().toString());
        }
    }

    static KafkaSink<String> copies(JsonNode job) {
        return KafkaSink.<String>builder()
                .setBootstrapServers(job.get("kafka").asText())
                .setRecordSerializer(KafkaRecordSerializationSchema.builder()
                        .setTopic(job.get("copies").asText())
                        .setValueSerializationSchema(new SimpleStringSchema())
                        .build())
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix(job.get("name").asText())
                .setProperty("transaction.timeout.ms", "600000")
                .setProperty("compression.type", "lz4")
                .setProperty("batch.size", "262144")
                .setProperty("linger.ms", "20")
                .build();
    }

    static <T> KafkaSource<T> source(JsonNode job, DeserializationSchema<T> values) {
        return KafkaSource.<T>builder()
                .setBootstrapServers(job.get("kafka").asText())
                .setTopics(job.get("topic").asText())
                .setGroupId(job.get("name").asText())
                .setStartingOffsets(OffsetsInitializer.earliest())
                .setProperty("max.poll.records", "10000")
                .setValueOnlyDeserializer(values)
                .build();
    }

    static JdbcSink<Order> sink(JsonNode job) {
        JsonNode postgres = job.get("postgres");
        String url = "jdbc:postgresql://%s:%s/%s?reWriteBatchedInserts=true".formatted(
                postgres.get("host").asText(), postgres.get("port").asText(), postgres.get("dbname").asText());
        String user = postgres.get("user").asText(), password = postgres.get("password").asText();
        String insert = "INSERT INTO %s (id, \"user\", cents, sku, qty, ts) VALUES (?, ?, ?, ?, ?, ?)"
                .formatted(job.at("/tables/0").asText());
        return JdbcSink.<Order>builder()
                .withQueryStatement(insert, (statement, order) -> {
                    statement.setLong(1, order.id);
                    statement.setLong(2, order.user);
                    statement.setLong(3, order.cents);
                    statement.setString(4, order.sku);
                    statement.setLong(5, order.qty);
                    statement.setLong(6, order.ts);
                })
                // XA allows no retries, and Postgres only one XA transaction on a connection.
                .withExecutionOptions(JdbcExecutionOptions.builder().withBatchSize(10_000).withMaxRetries(0).build())
                .buildExactlyOnce(JdbcExactlyOnceOptions.builder().withTransactionPerConnection(true).build(), () -> {
                    PGXADataSource database = new PGXADataSource();
                    database.setUrl(url);
                    database.setUser(user);
                    database.setPassword(password);
                    return database;
                });
    }
}
