import io.aeron.Aeron;
import io.aeron.CommonContext;
import io.aeron.ExclusivePublication;
import io.aeron.Image;
import io.aeron.Publication;
import io.aeron.Subscription;
import io.aeron.logbuffer.BufferClaim;
import io.aeron.logbuffer.FragmentHandler;
import io.aeron.logbuffer.Header;
import java.util.Random;
import java.util.Scanner;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.agrona.BufferUtil;
import org.agrona.DirectBuffer;
import org.agrona.concurrent.UnsafeBuffer;

/**
 * One side of a two-way connection over Aeron IPC, started by {@link Rounds}. It does the work of
 * the benchmark's other subjects: each payload is copied in and out, and its number is checked.
 *
 * <p>Each line of its input asks for a round of that many nanoseconds, and the leader prints the
 * time that one message took. Between rounds it sleeps, and it exits when its input ends.
 */
final class End implements FragmentHandler {
    // The compiler treats these as constants, so a setting costs nothing when it is off.
    private static final boolean LEADS = Boolean.getBoolean("end.leads");
    private static final boolean ECHOES = Boolean.getBoolean("end.echoes");
    private static final boolean CLAIMS = Boolean.getBoolean("end.claims");
    private static final int SIZE = Integer.getInteger("end.size");

    /** The flag, beside its number, of the last message of a phase. The follower answers it. */
    private static final int LAST = 1 << 31;

    /** How many messages one poll may take. */
    private static final int POLL_LIMIT = 256;

    private final UnsafeBuffer payload =
        new UnsafeBuffer(BufferUtil.allocateDirectAligned(SIZE, 4096));
    private final BufferClaim claim = new BufferClaim();
    private final ExclusivePublication outgoing;
    private final Image incoming;

    /** The number of the current message within its phase. */
    private int number;

    /** How many phases of this round the follower has seen end. */
    private int phases;

    private End() throws InterruptedException {
        // With an invoker, the client has no thread that would take turns with this one.
        Aeron aeron = Aeron.connect(
            new Aeron.Context().useConductorAgentInvoker(true).preTouchMappedMemory(true));
        outgoing = aeron.addExclusivePublication(CommonContext.IPC_CHANNEL, LEADS ? 1 : 2);
        Subscription subscription = aeron.addSubscription(CommonContext.IPC_CHANNEL, LEADS ? 2 : 1);
        while (!subscription.isConnected() || !outgoing.isConnected()) {
            aeron.conductorAgentInvoker().invoke();
            Thread.sleep(1);
        }
        incoming = subscription.imageAtIndex(0);
        if (SIZE < Integer.BYTES || SIZE > outgoing.maxPayloadLength()) {
            throw new IllegalArgumentException("sizes go from 4 to " + outgoing.maxPayloadLength());
        }
        byte[] noise = new byte[SIZE];
        new Random(1).nextBytes(noise);
        payload.putBytes(0, noise);
    }

    private void send() {
        long result;
        while ((result = CLAIMS ? outgoing.tryClaim(SIZE, claim) : outgoing.offer(payload)) < 0) {
            if (result != Publication.BACK_PRESSURED && result != Publication.ADMIN_ACTION) {
                Rounds.fail("cannot send: " + Publication.errorString(result));
            }
            Thread.onSpinWait();
        }
        if (CLAIMS) {
            claim.putBytes(payload, 0, SIZE).commit();
        }
    }

    @Override
    public void onFragment(DirectBuffer buffer, int offset, int length, Header header) {
        payload.putBytes(0, buffer, offset, SIZE);
        int mark = payload.getInt(0);
        if (length != SIZE || (mark & ~LAST) != number) {
            // A poll would catch an exception, and go on.
            Rounds.fail("message " + number + " was lost or repeated");
        }
        if (LEADS) {
            return;
        }
        boolean isLast = (mark & LAST) != 0;
        if (ECHOES || isLast) {
            send();
        }
        number++;
        // The same poll may go on to the next phase's first message.
        if (isLast) {
            number = 0;
            phases++;
        }
    }

    private void receive() {
        while (incoming.poll(this, POLL_LIMIT) == 0) {
            Thread.onSpinWait();
        }
    }

    private void sendBatch(int count) {
        for (int sent = 0; sent < count; sent++) {
            payload.putInt(0, number);
            send();
            if (ECHOES) {
                receive();
            }
            number++;
        }
    }

    /** Sends batches for this long, ends the phase, and gives the number of messages. */
    private int leadPhase(long nanos, int batch) {
        number = 0;
        for (long start = System.nanoTime(); System.nanoTime() - start < nanos;) {
            sendBatch(batch);
        }
        payload.putInt(0, number | LAST);
        send();
        receive();
        return number + 1;
    }

    /** Waits for the follower, warms up for a quarter of the time, and measures. */
    private double leadRound(long nanos) {
        leadPhase(0, 1);
        // A batch is long enough that reading the clock after it costs nothing.
        int batch = leadPhase(nanos / 4, 16) / 8 + 1;
        long start = System.nanoTime();
        int count = leadPhase(nanos, batch);
        return (double) (System.nanoTime() - start) / count;
    }

    private void followRound() {
        phases = 0;
        while (phases < 3) {
            receive();
        }
    }

    /** Reads on a thread of its own, so that the end of the input also stops a side that spins. */
    private static BlockingQueue<Long> readRequests() {
        BlockingQueue<Long> requests = new LinkedBlockingQueue<>();
        Runnable read = () -> {
            new Scanner(System.in).forEachRemaining(word -> requests.add(Long.valueOf(word)));
            Runtime.getRuntime().halt(0);
        };
        new Thread(read).start();
        return requests;
    }

    public static void main(String[] args) throws InterruptedException {
        Rounds.failOnUncaughtExceptions();
        BlockingQueue<Long> requests = readRequests();
        End end = new End();
        while (true) {
            long nanos = requests.take();
            if (LEADS) {
                System.out.println(end.leadRound(nanos));
            } else {
                end.followRound();
            }
        }
    }
}
