/** Two methods of one name, which spin for one and for three parts of CPU time. */
public class Overloads {
    static volatile long sum;

    static void load(int parts) {
        for (long turn = 0; turn < parts * 20_000_000L; turn++) sum += turn;
    }

    static void load(String parts) {
        for (long turn = 0; turn < parts.length() * 20_000_000L; turn++) sum += turn;
    }

    public static void main(String[] arguments) {
        load(1);
        load("abc");
    }
}
