package demo;

/** Nearly all of its time goes to the loop in digest, which is inlined into another loop. */
public class Checksums {
    static volatile int last;
    static volatile long rounds;

    static void digest(short[] block) {
        int sum = 1;
        for (int at = 0; at < block.length; at++) sum = sum * 65599 ^ block[at];
        last = sum;
    }

    static void tally() {
        rounds++;
    }

    static void apartBatch(short[] block, int count) {
        for (int n = 0; n < count; n++) {
            digest(block);
            tally();
        }
    }

    public static void main(String[] arguments) {
        short[] small = new short[200], large = new short[5000];
        for (int n = 0; n < 20_000; n++) apartBatch(small, 5);
        System.out.println("ready");
        for (;;) apartBatch(large, 50);
    }
}
