package demo;

import static java.lang.foreign.ValueLayout.*;

import java.lang.foreign.*;
import java.lang.invoke.MethodHandles;

/** Calls libc's qsort, and is called back, without JNI. Needs JDK 22. */
public class Sorter {
    static int compare(MemorySegment left, MemorySegment right) {
        return 0;
    }

    public static void main(String[] arguments) throws Throwable {
        Linker linker = Linker.nativeLinker();
        var comparing = FunctionDescriptor.of(JAVA_INT, ADDRESS, ADDRESS);
        var sorting = FunctionDescriptor.ofVoid(ADDRESS, JAVA_LONG, JAVA_LONG, ADDRESS);
        var compare = MethodHandles.lookup().findStatic(Sorter.class, "compare", comparing.toMethodType());
        var qsort = linker.downcallHandle(linker.defaultLookup().find("qsort").get(), sorting);
        MemorySegment callback = linker.upcallStub(compare, comparing, Arena.global());
        MemorySegment numbers = Arena.global().allocate(JAVA_INT, 1000);
        for (long round = 0; ; round++) {
            if (round == 20) System.out.println("ready");
            qsort.invokeExact(numbers, 1000L, 4L, callback);
        }
    }
}
