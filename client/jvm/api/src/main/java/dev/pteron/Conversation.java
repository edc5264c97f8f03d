package dev.pteron;

import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import dev.pteron.PteronException.Reason;
import dev.pteron.internal.proto.ConversationRequest;
import dev.pteron.internal.proto.ConversationResponse;
import dev.pteron.internal.proto.Finished;
import dev.pteron.internal.proto.OpenSession;
import dev.pteron.internal.proto.StopTurn;
import dev.pteron.internal.proto.TextChunk;
import dev.pteron.internal.proto.TextServiceGrpc;
import io.grpc.Deadline;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import org.jspecify.annotations.Nullable;

/**
 * What stands behind an {@link LlmModule}: a context on the server. The first turn opens its
 * stream, so one that is not yet used has nothing to lose. No turn is ever sent twice.
 *
 * <p>Its methods block, and are for one thread at a time, but for {@link #stop} and {@link #close}.
 */
final class Conversation {
  private static final ConversationRequest STOP =
      ConversationRequest.newBuilder().setStop(StopTurn.getDefaultInstance()).build();

  private static final class Stream extends Duplex<ConversationRequest, ConversationResponse> {
    Stream(Connection connection, String token) {
      super(connection, TextServiceGrpc.getRunConversationMethod(), token);
    }
  }

  private final Connection connection;
  private final ConversationRequest opening;
  private final Timeout timeout;
  private final Runnable release;

  private @Nullable PteronException lost;
  private int contextTokens;

  /** The last stream counts against the server's caps on sessions until this is done. */
  private CompletableFuture<?> released = CompletableFuture.completedFuture(null);

  // This object's lock guards these.
  private @Nullable Stream stream;
  private @Nullable CompletableFuture<?> attempts;
  private boolean isStoppable;
  private boolean isTurnSent;
  private boolean isStopWanted;
  private boolean isClosed;

  Conversation(Connection connection, OpenSession open, Timeout timeout, Runnable release) {
    this.connection = connection;
    this.opening = ConversationRequest.newBuilder().setOpen(open).build();
    this.timeout = timeout;
    this.release = release;
  }

  int contextTokens() {
    return contextTokens;
  }

  /** Has the server load the model, and say why if it is no language model. */
  void load() {
    if (currentStream() == null) {
      open(timeout.fromNow());
      finishStream();
    }
  }

  /**
   * Sends a {@code generate} or a {@code prefill}, and hands over its chunks. A turn that the
   * server fails leaves the context as it was. One that ends in any other way loses it, since it
   * would hold text that nobody saw.
   */
  Finished turn(ConversationRequest request, Consumer<TextChunk> take) {
    if (lost != null) {
      throw lost.rethrown();
    }
    connection.checkSize(request);
    synchronized (this) {
      isStoppable = request.hasGenerate();
      isStopWanted = false;
    }
    Deadline deadline = timeout.fromNow();
    Stream open = currentStream();
    if (open == null) {
      open = open(deadline);
    }

    ConversationResponse last = null;
    try {
      send(open, withTimeout(request, deadline));
      last = readTurn(open, deadline, take);
    } finally {
      synchronized (this) {
        isTurnSent = false;
      }
      if (last == null && lost == null) {
        lose(Failures.sessionLost("a turn was given up before its end", null));
      }
    }
    if (last.hasError()) {
      throw Failures.fromCall(last.getError());
    }
    contextTokens = last.getFinished().getContextTokens();
    return last.getFinished();
  }

  /** A prefill is never stopped, since the next turn would go on from half a prompt. */
  synchronized void stop() {
    if (!isStoppable || isStopWanted) {
      return;
    }
    isStopWanted = true;
    if (isTurnSent && stream != null) {
      stream.send(STOP);
    }
  }

  void reset() {
    finishStream();
    lost = null;
    contextTokens = 0;
  }

  void close() {
    CompletableFuture<?> unfinished;
    synchronized (this) {
      if (isClosed) {
        return;
      }
      isClosed = true;
      unfinished = attempts;
    }
    if (unfinished != null) {
      unfinished.completeExceptionally(Failures.moduleClosed());
    }
    replaceStream(null, Failures.moduleClosed());
    release.run();
  }

  synchronized void checkOpen() {
    if (isClosed) {
      throw new IllegalStateException("the module is closed");
    }
    connection.checkOpen();
  }

  private Stream open(@Nullable Deadline deadline) {
    Futures.await(released.thenRun(() -> {}));
    CompletableFuture<Void> failure = new CompletableFuture<>();
    CompletableFuture<Stream> opened =
        new Retry<>(connection, deadline, token -> attempt(token, failure)).start();
    Futures.whenDone(
        opened,
        (fresh, error) -> {
          if (error != null) {
            failure.complete(null);
          }
        });
    synchronized (this) {
      attempts = opened;
      if (isClosed) {
        opened.completeExceptionally(Failures.moduleClosed());
      }
    }

    Stream fresh = Futures.await(opened);
    replaceStream(fresh, Failures.moduleClosed());
    return fresh;
  }

  /** A stream may open just as its caller gives up, which {@code failure} then tells. */
  private CompletableFuture<Stream> attempt(String token, CompletableFuture<?> failure) {
    Stream fresh = new Stream(connection, token);
    Futures.whenDone(failure, () -> fresh.cancel(Failures.sessionLost("it did not open", null)));
    return Futures.map(fresh.exchange(opening), opened -> fresh);
  }

  private synchronized void send(Stream open, ConversationRequest request) {
    open.send(request);
    isTurnSent = true;
    if (isStopWanted) {
      open.send(STOP);
    }
  }

  private static ConversationRequest withTimeout(
      ConversationRequest request, @Nullable Deadline deadline) {
    if (deadline == null) {
      return request;
    }
    long left = Math.max(deadline.timeRemaining(NANOSECONDS), 1);
    ConversationRequest.Builder limited = request.toBuilder();
    return request.hasPrefill()
        ? limited.setPrefill(request.getPrefill().toBuilder().setTimeoutNanos(left)).build()
        : limited.setGenerate(request.getGenerate().toBuilder().setTimeoutNanos(left)).build();
  }

  /** Returns the turn's last reply. A later server may send other news, which is passed over. */
  private ConversationResponse readTurn(
      Stream open, @Nullable Deadline deadline, Consumer<TextChunk> take) {
    while (true) {
      ConversationResponse response = receive(open, deadline);
      if (response.hasChunk()) {
        take.accept(response.getChunk());
      } else if (response.hasFinished() || response.hasError()) {
        return response;
      }
    }
  }

  private ConversationResponse receive(Stream open, @Nullable Deadline deadline) {
    // A reply that is already here would be handed over without a look at the flag.
    if (Thread.currentThread().isInterrupted()) {
      throw Failures.interrupted(null);
    }
    CompletableFuture<ConversationResponse> reply = open.receive();
    if (deadline != null) {
      // The time that the caller took over a chunk is not the server's silence.
      Deadline since = deadline.isExpired() ? Deadline.after(0, SECONDS) : deadline;
      Futures.at(
          since.offset(Duplex.GRACE_SECONDS, SECONDS),
          reply,
          () -> open.cancel(Failures.sessionLost("the server fell silent", null)));
    }
    try {
      return Futures.await(reply);
    } catch (PteronException e) {
      throw e.getReason() == Reason.CANCELLED ? e : lose(Session.asLoss(e));
    }
  }

  private void finishStream() {
    Stream last;
    synchronized (this) {
      last = stream;
      stream = null;
    }
    if (last != null) {
      released = last.finish();
    }
  }

  private PteronException lose(PteronException why) {
    lost = why;
    replaceStream(null, why);
    return why;
  }

  private synchronized @Nullable Stream currentStream() {
    return stream;
  }

  private void replaceStream(@Nullable Stream fresh, PteronException why) {
    Stream unwanted;
    synchronized (this) {
      if (fresh != null && isClosed) {
        unwanted = fresh;
      } else {
        unwanted = stream;
        stream = fresh;
      }
    }
    if (unwanted != null) {
      unwanted.cancel(why);
    }
  }
}
