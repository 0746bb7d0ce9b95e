package demo;

import java.lang.reflect.Constructor;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.function.LongUnaryOperator;

/** Deoptimises and unloads code while a profiler runs. */
public class Churn {
    static final int DEPTHS = 13, CLASSES = 20;
    static volatile long sum;

    public static void main(String[] arguments) throws Exception {
        if (arguments[0].equals("deoptimised")) {
            for (int n = 0; n < 30_000; n++) assuming(new Only(), false);
            assuming(new Only(), true);
        }
        byte[] pattern = Files.readAllBytes(Paths.get(Churn.class.getResource("Made0000.class").toURI()));
        System.out.println("ready");
        while (System.in.available() == 0) sum++;
        for (int number = 1; ; number++) {
            LongUnaryOperator made = new Loader().copy(pattern, String.format("%04d", number));
            if (number == CLASSES) System.out.println("last");
            do descend(number % DEPTHS, made); while (number == CLASSES);
            made = null;
            System.gc();
        }
    }

    /** The depth tells which class must be running. */
    static void descend(int depth, LongUnaryOperator made) {
        if (depth > 0) descend(depth - 1, made);
        else for (int n = 0; n < 6000; n++) sum = made.applyAsLong(sum);
    }

    static class Loader extends ClassLoader {
        LongUnaryOperator copy(byte[] pattern, String number) throws Exception {
            String text = new String(pattern, StandardCharsets.ISO_8859_1).replace("0000", number);
            byte[] bytes = text.getBytes(StandardCharsets.ISO_8859_1);
            Constructor<?> make = defineClass(null, bytes, 0, bytes.length).getDeclaredConstructor();
            make.setAccessible(true);
            return (LongUnaryOperator) make.newInstance();
        }
    }

    static class Only {
        void inlined(boolean isLast) throws Exception { apartOverturn(isLast); }
    }

    static class Another extends Only {
        void inlined(boolean isLast) {}
    }

    /** Is compiled on the assumption that Only has no subclass. */
    static void assuming(Only only, boolean isLast) throws Exception { only.inlined(isLast); }

    /** Never returns, so its caller's frame stays as deoptimisation has left it. */
    static void apartOverturn(boolean isLast) throws Exception {
        if (!isLast) return;
        Class.forName("demo.Churn$Another");
        System.out.println("ready");
        while (true) sum++;
    }
}

class Made0000 implements LongUnaryOperator {
    public long applyAsLong(long seed) { return work0000(seed); }

    static long work0000(long seed) {
        for (int n = 0; n < 2500; n++) seed = seed * seed + n;
        return seed;
    }
}
