/** Runs javac over and over. Prints a line before each round. */
class Again {
    public static void main(String[] arguments) {
        do {
            System.out.println();
        } while (com.sun.tools.javac.Main.compile(arguments) == 0);
    }
}
