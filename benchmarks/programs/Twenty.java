/**
 * Spins under exactly 20 Java frames, on one of 64 paths that changes every 20 µs or so. Its
 * methods must not be inlined. Prints a line once they have been compiled.
 */
class Twenty extends Thread {
    static final int LEVELS = 18, BRANCHING = 6, WARM_UP_ROUNDS = 50_000;

    public static void main(String[] arguments) {
        new Twenty().start();
    }

    @Override
    public void run() {
        for (long round = 0, path = 1; ; round++) {
            path = left(LEVELS - 1, path);
            if (round == WARM_UP_ROUNDS)
                System.out.println("ready");
        }
    }

    static long left(int depth, long path) {
        if (depth == 0)
            return leaf(path);
        boolean turns = depth <= BRANCHING && path << depth < 0;
        return turns ? right(depth - 1, path) : left(depth - 1, path);
    }

    static long right(int depth, long path) {
        if (depth == 0)
            return leaf(path);
        return path << depth < 0 ? right(depth - 1, path) : left(depth - 1, path);
    }

    static long leaf(long path) {
        for (int step = 0; step < 15_000; step++)
            path = path * 6364136223846793005L + 1;
        return path;
    }
}
