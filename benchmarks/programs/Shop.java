import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.OutputStream;
import java.math.BigDecimal;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.time.LocalDate;
import java.time.format.DateTimeFormatter;
import java.util.Comparator;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.zip.GZIPOutputStream;
import javax.xml.parsers.DocumentBuilderFactory;
import javax.xml.transform.TransformerFactory;
import javax.xml.transform.dom.DOMSource;
import javax.xml.transform.stream.StreamResult;
import org.w3c.dom.Document;
import org.w3c.dom.Element;
import org.w3c.dom.NodeList;

/** An HTTP service on loopback that searches, sums and updates orders. Prints its port. */
class Shop {
    record Order(int id, String customer, LocalDate day, BigDecimal price) {}

    interface Endpoint {
        void answer(HttpExchange exchange, OutputStream body) throws Exception;
    }

    static final int ORDERS = 5000;
    static final Map<Integer, Order> orders = new ConcurrentHashMap<>();

    public static void main(String[] arguments) throws IOException {
        Random random = new Random(1);
        IntStream.range(0, ORDERS).forEach(id -> orders.put(id, new Order(
                id,
                Long.toString(random.nextLong(1L << 40), 36),
                LocalDate.ofEpochDay(19000 + random.nextInt(700)),
                BigDecimal.valueOf(random.nextInt(100000), 2))));
        System.setProperty("sun.net.httpserver.nodelay", "true");
        HttpServer server =
                HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0), 0);
        Map.<String, Endpoint>of("/search", Shop::search, "/sums", Shop::sums, "/put", Shop::put)
                .forEach((path, endpoint) -> server.createContext(path, e -> serve(e, endpoint)));
        server.setExecutor(Executors.newFixedThreadPool(8));
        server.start();
        System.out.println(server.getAddress().getPort());
    }

    static void serve(HttpExchange exchange, Endpoint endpoint) throws IOException {
        exchange.getResponseHeaders().set("Content-Encoding", "gzip");
        exchange.sendResponseHeaders(200, 0);
        try (OutputStream body = new GZIPOutputStream(exchange.getResponseBody())) {
            endpoint.answer(exchange, body);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    static void search(HttpExchange exchange, OutputStream body) throws Exception {
        Pattern pattern = Pattern.compile(exchange.getRequestURI().getQuery());
        List<Order> found = orders.values().stream()
                .filter(order -> pattern.matcher(order.customer()).find())
                .sorted(Comparator.comparing(Order::price).thenComparing(Order::customer))
                .limit(50)
                .toList();
        Document page = DocumentBuilderFactory.newInstance().newDocumentBuilder().newDocument();
        page.appendChild(page.createElement("orders"));
        for (Order order : found) {
            Element row = page.createElement("order");
            row.setAttribute("day", DateTimeFormatter.ISO_DATE.format(order.day()));
            row.setTextContent(String.format("%s owes %,.2f", order.customer(), order.price()));
            page.getDocumentElement().appendChild(row);
        }
        TransformerFactory.newInstance().newTransformer()
                .transform(new DOMSource(page), new StreamResult(body));
    }

    static void sums(HttpExchange exchange, OutputStream body) throws Exception {
        Map<LocalDate, BigDecimal> months = orders.values().stream().collect(Collectors.groupingBy(
                order -> order.day().withDayOfMonth(1),
                TreeMap::new,
                Collectors.reducing(BigDecimal.ZERO, Order::price, BigDecimal::add)));
        byte[] text = months.toString().getBytes(StandardCharsets.UTF_8);
        body.write(text);
        body.write(HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text))
                .getBytes(StandardCharsets.UTF_8));
    }

    static void put(HttpExchange exchange, OutputStream body) throws Exception {
        NodeList rows = DocumentBuilderFactory.newInstance().newDocumentBuilder()
                .parse(exchange.getRequestBody()).getElementsByTagName("order");
        for (int index = 0; index < rows.getLength(); index++) {
            Element row = (Element) rows.item(index);
            BigDecimal price = new BigDecimal(row.getTextContent());
            Order order = orders.computeIfPresent(
                    Integer.parseInt(row.getAttribute("id")) % ORDERS,
                    (id, old) -> new Order(id, old.customer(), old.day(), price));
            body.write(order.toString().getBytes(StandardCharsets.UTF_8));
        }
    }
}
