package demo;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.function.IntConsumer;

/**
 * One chain of calls, through a lambda, a method handle, and native code in both directions.
 * Once warm it prints the JVM's own stack trace of that chain, and "ready".
 */
public class Chain {
    static final int WARM_UP = 30_000, TELL = -1, SLEEP = -2, ALLOCATE = -3, STEPS = 3_000_000;
    static final MethodHandle HANDLE = handle();

    static native void spin(int steps);

    static native void callBack(int steps);

    static native void pretend(String change);

    public static void main(String[] arguments) throws Throwable {
        System.load(System.getProperty("natives"));
        if (arguments.length > 1) pretend(arguments[1]);
        int last = arguments[0].equals("sleep") ? SLEEP : arguments[0].equals("allocate") ? ALLOCATE : STEPS;
        IntConsumer lambda = steps -> outer(steps);
        for (int round = -WARM_UP; ; round++)
            lambda.accept(round < -1 ? 0 : round < 0 ? TELL : last);
    }

    static void outer(int steps) {
        try {
            HANDLE.invokeExact(steps);
        } catch (Throwable error) {
            throw new AssertionError(error);
        }
    }

    static void handled(int steps) {
        callBack(steps);
    }

    static void calledBack(int steps) {
        Nested.größe(steps);
    }

    static class Nested {
        static void größe(int steps) {
            inner(steps);
        }
    }

    static void tell() {
        StackTraceElement[] frames = new Throwable().getStackTrace();
        for (int n = frames.length - 1; n > 0; n--) {
            StackTraceElement at = frames[n];
            String name = at.getClassName() + "." + at.getMethodName();
            System.out.println(name + " " + at.getFileName() + " " + at.getLineNumber());
        }
        System.out.println("ready");
    }

    static MethodHandle handle() {
        try {
            MethodType type = MethodType.methodType(void.class, int.class);
            return MethodHandles.lookup().findStatic(Chain.class, "handled", type);
        } catch (ReflectiveOperationException error) {
            throw new AssertionError(error);
        }
    }

    static void inner(int steps) {
        spin(steps);
    }
}
