import io.aeron.CommonContext;
import io.aeron.driver.MediaDriver;
import io.aeron.driver.ThreadingMode;
import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.io.PrintStream;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.TimeUnit;
import org.agrona.IoUtil;
import org.agrona.concurrent.AgentInvoker;
import org.agrona.concurrent.IdleStrategy;
import org.agrona.concurrent.SleepingIdleStrategy;

/**
 * Rounds of Aeron IPC between two pinned processes, each an {@link End}. This third process is
 * their media driver.
 *
 * <pre>
 * Rounds pingpong|stream offer|claim SIZE LEADER_CPU FOLLOWER_CPU [PORT OWNER_PID]
 * </pre>
 *
 * Without a port, it warms up and prints the nanoseconds for one message in one round. With one, it
 * warms up and listens on loopback until the owner exits: a client sends a round's length in
 * nanoseconds, and gets that figure. Java takes seconds to reach its full speed, so only processes
 * that stay can take turns with other subjects in short rounds.
 */
final class Rounds {
    private static final long MILLISECOND = 1_000_000;
    private static final long USUAL_ROUND = 40 * MILLISECOND;

    /** Aeron keeps its shared memory in files here. */
    private static final File DIRECTORY =
        new File(CommonContext.getAeronDirectoryName() + "-" + ProcessHandle.current().pid());

    private final AgentInvoker driver = startDriver();

    /** A driver that spins would take a CPU from one of the two sides. */
    private final IdleStrategy idle = new SleepingIdleStrategy(MILLISECOND / 10);

    private final List<PrintStream> requests = new ArrayList<>();
    private final ConcurrentLinkedQueue<String> results = new ConcurrentLinkedQueue<>();

    static void fail(String why) {
        System.err.println(why);
        System.exit(1);
    }

    static void failOnUncaughtExceptions() {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error.toString()));
    }

    /** The driver has no thread. It runs only during a round, and so disturbs no other subject. */
    private static AgentInvoker startDriver() {
        MediaDriver.Context context = new MediaDriver.Context();
        context.aeronDirectoryName(DIRECTORY.getPath()).threadingMode(ThreadingMode.INVOKER);
        context.ipcTermBufferLength(4 << 20).ipcMtuLength(65_504).termBufferSparseFile(false);
        // The two sides send no heartbeats.
        context.clientLivenessTimeoutNs(TimeUnit.DAYS.toNanos(1));
        context.publicationUnblockTimeoutNs(TimeUnit.DAYS.toNanos(2));
        return MediaDriver.launch(context).sharedAgentInvoker();
    }

    private Process startEnd(String cpu, boolean leads, List<String> work) throws IOException {
        List<String> command = new ArrayList<>(List.of("taskset", "--cpu-list", cpu));
        command.add(System.getProperty("java.home") + "/bin/java");
        command.add("--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED");
        command.addAll(List.of("-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xms64m"));
        command.addAll(List.of("-Dagrona.disable.bounds.checks=true", "-Daeron.dir=" + DIRECTORY));
        command.add("-Dend.leads=" + leads);
        command.addAll(work);
        command.addAll(List.of("-cp", System.getProperty("java.class.path"), "End"));
        Process end =
            new ProcessBuilder(command).redirectError(ProcessBuilder.Redirect.INHERIT).start();
        end.onExit().thenRun(() -> fail("one of Aeron's two sides has ended"));
        requests.add(new PrintStream(end.getOutputStream(), true));
        return end;
    }

    private void connect(String leaderCpu, String followerCpu, List<String> work)
        throws IOException {
        startEnd(followerCpu, false, work);
        BufferedReader output = startEnd(leaderCpu, true, work).inputReader();
        new Thread(() -> output.lines().forEach(results::add)).start();
        round(0);
        // All three have mapped the files. Without names, not even a kill leaves them behind.
        IoUtil.delete(DIRECTORY, false);
    }

    private String round(long nanos) {
        requests.forEach(end -> end.println(nanos));
        while (results.isEmpty()) {
            idle.idle(driver.invoke());
        }
        return results.remove();
    }

    /** Short rounds show the compiler every branch, and long ones make it optimise the loops. */
    private void warmUp() {
        for (int count = 0; count < 200; count++) {
            round(MILLISECOND);
        }
        for (int count = 0; count < 30; count++) {
            round(USUAL_ROUND);
        }
    }

    private void serve(int port) throws IOException {
        try (ServerSocket listener = new ServerSocket(port, 0, InetAddress.getLoopbackAddress())) {
            while (true) {
                try (Socket client = listener.accept()) {
                    Scanner request = new Scanner(client.getInputStream());
                    if (request.hasNextLong()) {
                        client.getOutputStream().write(round(request.nextLong()).getBytes());
                    }
                }
            }
        }
    }

    public static void main(String[] args) throws IOException {
        failOnUncaughtExceptions();
        String usage = "(pingpong|stream) (offer|claim) \\d+ \\d+ \\d+( \\d+ \\d+)?";
        if (!String.join(" ", args).matches(usage)) {
            fail("usage: Rounds pingpong|stream offer|claim SIZE CPU CPU [PORT OWNER_PID]");
        }
        boolean serves = args.length > 5;
        Runtime.getRuntime().addShutdownHook(new Thread(() -> IoUtil.delete(DIRECTORY, true)));
        if (serves) {
            ProcessHandle owner = ProcessHandle.of(Long.parseLong(args[6])).orElseThrow();
            owner.onExit().thenRun(() -> System.exit(0));
        }
        List<String> work = List.of("-Dend.echoes=" + args[0].equals("pingpong"),
            "-Dend.claims=" + args[1].equals("claim"), "-Dend.size=" + args[2]);
        Rounds rounds = new Rounds();
        rounds.connect(args[3], args[4], work);
        rounds.warmUp();
        if (serves) {
            rounds.serve(Integer.parseInt(args[5]));
        }
        System.out.println(rounds.round(USUAL_ROUND));
        System.exit(0);
    }
}
