package demo;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.security.MessageDigest;
import java.util.concurrent.ThreadFactory;

/**
 * Spends its time between frames: in prologues, stubs, adapters, barriers and the VM itself.
 * Every exercise is reached by main, first, second, third. Those that are to stay interpreted
 * or out of line say so by their names, for the compiler's options to match.
 */
public class Workout {
    static volatile Object kept;
    static volatile long sum;
    static volatile boolean isOver;
    static MethodHandle handle; // not final, so that calls take the VM's intrinsics

    interface Shape { int sides(); }
    abstract static class Base implements Shape { abstract int corners(); }
    static class A extends Base { public int sides() { return 1; } int corners() { return 4; } }
    static class B extends Base { public int sides() { return 2; } int corners() { return 5; } }
    static class C extends Base { public int sides() { return 3; } int corners() { return 6; } }
    static class Node { Node next; }

    static final Base[] SHAPES = {new A(), new B(), new C()};
    static final byte[] FROM = new byte[1 << 14], TO = new byte[1 << 14];
    static final Node[] NODES = new Node[1 << 16];

    public static void main(String[] exercises) throws Throwable {
        MethodType type = MethodType.methodType(int.class, int.class);
        handle = MethodHandles.lookup().findStatic(Workout.class, "apartLeaf", type);
        if (exercises[0].equals("virtual")) {
            Object builder = Thread.class.getMethod("ofVirtual").invoke(null);
            Object factory = Class.forName("java.lang.Thread$Builder").getMethod("factory").invoke(builder);
            Thread thread = ((ThreadFactory) factory).newThread(Workout::mounted);
            thread.start();
            System.out.println("ready");
            thread.join();
        }
        if (exercises[0].equals("polls")) new Thread(Workout::interrupt).start();
        System.out.println("ready");
        while (true) for (String exercise : exercises) apartFirst(exercise);
    }

    static void mounted() {
        try {
            while (true) apartFirst("yields");
        } catch (Throwable error) {
            throw new AssertionError(error);
        }
    }

    /** Asks for the others' stacks, which stops them at their next poll. */
    static void interrupt() {
        while (true) kept = Thread.getAllStackTraces();
    }

    static void apartFirst(String exercise) throws Throwable { apartSecond(exercise); }
    static void apartSecond(String exercise) throws Throwable { apartThird(exercise); }

    static void apartThird(String exercise) throws Throwable {
        switch (exercise) {
            case "calls": apartCalls(); break;
            case "adapters": apartAdapters(); break;
            case "handles": apartHandles(); break;
            case "intrinsics": apartIntrinsics(); break;
            case "exceptions": apartExceptions(); break;
            case "garbage": apartGarbage(); break;
            case "polls": apartPolls(); break;
            case "yields": apartYields(); break;
            default: throw new IllegalArgumentException(exercise);
        }
    }

    static void apartCalls() {
        int total = 0;
        for (int n = 0; n < 20_000; n++)
            total += ((Shape) SHAPES[n % 3]).sides() + SHAPES[n % 3].corners() + apartLeaf(n);
        sum = total;
    }

    static int apartLeaf(int n) { return n ^ 5; }

    static void apartAdapters() {
        for (int n = 0; n < 20_000; n++) sum = interpretedHop(n, 1, 2, 3, 4, 5, 6, 7);
    }

    static long interpretedHop(int n, long a, long b, long c, long d, long e, long f, long g) {
        return apartMany(n, a, b, c, d, e, f, g);
    }

    static long apartMany(int n, long a, long b, long c, long d, long e, long f, long g) { return n + g; }

    static void apartHandles() throws Throwable {
        int total = 0;
        for (int n = 0; n < 20_000; n++) total += (int) handle.invokeExact(n);
        sum = total;
    }

    static void apartIntrinsics() throws Exception {
        MessageDigest digest = MessageDigest.getInstance("SHA-256");
        for (int n = 0; n < 200; n++) System.arraycopy(FROM, n, TO, 0, FROM.length - 200);
        for (int n = 0; n < 4; n++) digest.update(TO);
        for (int n = 0; n < 2000; n++) sum = (long) Math.sin(n);
    }

    static void apartExceptions() {
        RuntimeException error = new IllegalStateException();
        for (int n = 0; n < 200; n++) {
            try {
                apartThrow(error);
            } catch (IllegalStateException caught) {
                sum = n;
            }
        }
    }

    static void apartThrow(RuntimeException error) { throw error; }

    static void apartGarbage() {
        for (int n = 0; n < 5000; n++) {
            int place = (int) (sum++ * 7919 & NODES.length - 1);
            Node node = new Node(), other = NODES[place ^ 1];
            if (other != null) other.next = null;
            node.next = other;
            NODES[place] = node;
            kept = new byte[200];
        }
    }

    static void apartPolls() {
        for (long n = 0; n < 100_000 && !isOver; n++) sum = n;
    }

    static void apartYields() {
        Thread.yield();
        apartCalls();
    }
}
