package demo;

import javax.tools.ToolProvider;

/** Runs javac over and over, and prints "ready" once it is warm. */
public class Rebuild {
    static final int WARM_UP = 5;

    public static void main(String[] arguments) {
        for (int round = 1; ToolProvider.getSystemJavaCompiler().run(null, null, null, arguments) == 0; round++)
            if (round == WARM_UP) System.out.println("ready");
    }
}
