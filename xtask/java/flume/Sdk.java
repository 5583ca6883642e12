import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.StringReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Properties;
import org.apache.flume.Event;
import org.apache.flume.EventDeliveryException;
import org.apache.flume.FlumeException;
import org.apache.flume.api.RpcClient;
import org.apache.flume.api.RpcClientFactory;
import org.apache.flume.event.EventBuilder;

/**
 * An application on Flume's SDK. Its arguments are the client's properties. Each line of its input
 * is one call, with spaces between the bodies, and it prints how the call ended.
 */
public final class Sdk {
  private Sdk() {}

  /** Runs until its input ends. */
  public static void main(String[] arguments) throws Exception {
    Properties properties = new Properties();
    properties.load(new StringReader(String.join("\n", arguments)));
    BufferedReader input =
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    RpcClient client = null;
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      List<Event> events = new ArrayList<>();
      for (String body : line.split(" ")) {
        events.add(EventBuilder.withBody(body, StandardCharsets.UTF_8));
      }
      try {
        client = client == null ? RpcClientFactory.getInstance(properties) : client;
        if (events.size() == 1) {
          client.append(events.get(0));
        } else {
          client.appendBatch(events);
        }
        System.out.println("answer OK");
      } catch (EventDeliveryException | FlumeException failure) {
        System.out.println("answer " + failure + " " + failure.getCause());
        if (client != null) {
          client.close();
          client = null;
        }
        Thread.sleep(50);
      }
    }
    System.exit(0);
  }
}
