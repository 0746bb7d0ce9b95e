package demo;

import java.lang.reflect.Method;
import java.lang.reflect.Proxy;

/** Nearly all of its time goes to mix, which has no safepoint once it is inlined. */
public class Billing {
    static volatile long total;
    static final int[] counts = new int[8];

    static long mix(long value) {
        for (int round = 0; round < 150; round++) value = (value ^ value >>> 21) * 0x9E3779B97F4A7C15L + round;
        return value;
    }

    static long price(long value) {
        return mix(mix(value)) + 1;
    }

    static void count(long value) {
        synchronized (counts) {
            counts[(int) value & 7]++;
        }
    }

    static void bill() {
        long value = price(total);
        count(value);
        total = value;
    }

    static void apartBatch() {
        for (int n = 0; n < 100; n++) bill();
    }

    public static void serve() {
        for (int n = 0; n < 20_000; n++) apartBatch();
        System.out.println("ready");
        for (;;) apartBatch();
    }

    /** With any argument, it first generates other classes, which shifts the VM's counters. */
    public static void main(String[] arguments) throws Exception {
        ClassLoader loader = Billing.class.getClassLoader();
        if (arguments.length > 0) {
            Class<?>[] other = {AutoCloseable.class};
            ((AutoCloseable) Proxy.newProxyInstance(loader, other, (p, m, a) -> null)).close();
            Thread.class.getMethod("yield").invoke(null);
        }
        Method serve = Billing.class.getMethod("serve");
        Class<?>[] runnable = {Runnable.class};
        ((Runnable) Proxy.newProxyInstance(loader, runnable, (p, m, a) -> serve.invoke(null))).run();
    }
}
