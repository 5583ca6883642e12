import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.specific.SpecificDatumReader;
import org.apache.flume.source.avro.AvroFlumeEvent;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.common.utils.Utils;

/**
 * Kafka's own clients, at the broker that its argument names. Each line of its input is a command,
 * which it answers with one line.
 */
public final class Records {
  private Records() {}

  /** Runs until its input ends. */
  public static void main(String[] arguments) throws Exception {
    Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0]);
    BufferedReader input =
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try (Admin admin = Admin.create(settings);
        KafkaProducer<String, String> producer =
            new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
      for (String line = input.readLine(); line != null; line = input.readLine()) {
        String[] words = line.split(" ");
        String topic = words[1];
        String answer = "OK";
        switch (words[0]) {
          case "create" -> {
            NewTopic created = new NewTopic(topic, Integer.parseInt(words[2]), (short) 1);
            created.configs(Map.of("max.message.bytes", words[3]));
            admin.createTopics(List.of(created)).all().get();
          }
          case "produce" -> produce(producer, words);
          case "delete" -> {
            RecordsToDelete before = RecordsToDelete.beforeOffset(Long.parseLong(words[2]));
            admin.deleteRecords(Map.of(new TopicPartition(topic, 0), before)).all().get();
          }
          default -> answer = String.join("\t", consume(settings, topic));
        }
        System.out.println("answer " + answer);
      }
    }
  }

  /** Each value is its own key, and has the header "trace". */
  private static void produce(KafkaProducer<String, String> producer, String[] words)
      throws Exception {
    List<java.util.concurrent.Future<?>> sent = new ArrayList<>();
    for (int index = 2; index < words.length; index++) {
      ProducerRecord<String, String> record =
          new ProducerRecord<>(words[1], words[index], words[index]);
      record.headers().add("trace", "t".getBytes(StandardCharsets.UTF_8));
      sent.add(producer.send(record));
    }
    for (java.util.concurrent.Future<?> one : sent) {
      one.get();
    }
  }

  /** Every record, read as a Flume event. */
  private static List<String> consume(Map<String, Object> settings, String topic) throws Exception {
    List<String> found = new ArrayList<>();
    try (KafkaConsumer<String, byte[]> consumer =
        new KafkaConsumer<>(settings, new StringDeserializer(), new ByteArrayDeserializer())) {
      List<TopicPartition> partitions = new ArrayList<>();
      consumer
          .partitionsFor(topic)
          .forEach(info -> partitions.add(new TopicPartition(topic, info.partition())));
      consumer.assign(partitions);
      consumer.seekToBeginning(partitions);
      Map<TopicPartition, Long> ends = consumer.endOffsets(partitions);
      while (partitions.stream().anyMatch(own -> consumer.position(own) < ends.get(own))) {
        for (ConsumerRecord<String, byte[]> record : consumer.poll(Duration.ofMillis(100))) {
          found.add(describe(record, partitions.size()));
        }
      }
    }
    return found;
  }

  private static String describe(ConsumerRecord<String, byte[]> record, int partitions)
      throws Exception {
    AvroFlumeEvent event =
        new SpecificDatumReader<>(AvroFlumeEvent.class)
            .read(null, DecoderFactory.get().binaryDecoder(record.value(), null));
    Map<String, String> headers = new TreeMap<>();
    event.getHeaders().forEach((name, value) -> headers.put(name.toString(), value.toString()));
    byte[] key = record.key().getBytes(StandardCharsets.UTF_8);
    boolean placed = record.partition() == Utils.toPositive(Utils.murmur2(key)) % partitions;
    Header copied = record.headers().lastHeader("copied");
    return String.join(
        " ",
        StandardCharsets.UTF_8.decode(event.getBody()),
        headers.toString(),
        record.key(),
        Long.toString(record.timestamp()),
        StandardCharsets.UTF_8.decode(ByteBuffer.wrap(copied.value())),
        placed ? "placed" : "misplaced");
  }
}
