package dev.pteron;

import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import dev.pteron.PteronException.Reason;
import dev.pteron.internal.proto.ExecuteResponse;
import dev.pteron.internal.proto.OpenSession;
import dev.pteron.internal.proto.SessionCall;
import dev.pteron.internal.proto.SessionRequest;
import dev.pteron.internal.proto.SessionResponse;
import io.grpc.Deadline;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import org.jspecify.annotations.Nullable;

/**
 * Calls that share state, one at a time in the order that they were made. The first call opens the
 * stream, so a module that is loaded and not yet used has nothing to lose. Once it is open, nothing
 * is ever sent twice and it is never opened again.
 *
 * <p>No future is completed while this object's lock is held.
 */
final class Session {
  private static final class Call {
    final SessionCall message;
    final @Nullable Deadline deadline;
    final CompletableFuture<ExecuteResponse> result = new CompletableFuture<>();

    Call(SessionCall message, @Nullable Deadline deadline) {
      this.message = message;
      this.deadline = deadline;
    }
  }

  private final Connection connection;
  private final SessionRequest opening;

  private final Queue<Call> waiting = new ArrayDeque<>();
  private @Nullable Call running;
  private @Nullable Duplex<SessionRequest, SessionResponse> stream;
  private boolean isOpen;
  private @Nullable PteronException ended;

  Session(Connection connection, OpenSession open) {
    this.connection = connection;
    this.opening = SessionRequest.newBuilder().setOpen(open).build();
  }

  /** To give a call up, {@link #end} the session. */
  CompletableFuture<ExecuteResponse> call(SessionCall message, @Nullable Deadline deadline) {
    Call call = new Call(message, deadline);
    boolean isNext;
    synchronized (this) {
      if (ended != null) {
        return Futures.failed(ended);
      }
      isNext = running == null;
      if (isNext) {
        running = call;
      } else {
        waiting.add(call);
      }
    }
    if (isNext) {
      run(call);
    } else {
      Futures.at(deadline, call.result, () -> expireIfWaiting(call));
    }
    return call.result;
  }

  /** Frees the state, and fails all present and later calls. The first reason stands. */
  void end(PteronException why) {
    List<Call> calls = new ArrayList<>();
    synchronized (this) {
      if (ended != null) {
        return;
      }
      ended = why;
      if (running != null) {
        calls.add(running);
      }
      calls.addAll(waiting);
      waiting.clear();
    }
    replaceStream(null, why);
    for (Call call : calls) {
      call.result.completeExceptionally(why);
    }
  }

  private void expireIfWaiting(Call call) {
    synchronized (this) {
      if (!waiting.remove(call)) {
        return;
      }
    }
    call.result.completeExceptionally(Failures.timedOut());
  }

  private void run(Call call) {
    Duplex<SessionRequest, SessionResponse> open;
    synchronized (this) {
      if (ended != null) {
        return;
      }
      open = isOpen ? stream : null;
    }
    if (open != null) {
      send(open, call);
      return;
    }

    CompletableFuture<SessionResponse> opened =
        new Retry<>(connection, call.deadline, this::open).start();
    Futures.whenDone(call.result, () -> opened.cancel(false));
    Futures.whenDone(
        opened,
        (response, error) -> {
          if (error != null) {
            replaceStream(null, Failures.sessionLost("it did not open", error));
            finish(call, null, error);
            return;
          }
          synchronized (this) {
            isOpen = true;
          }
          run(call);
        });
  }

  private CompletableFuture<SessionResponse> open(String token) {
    Duplex<SessionRequest, SessionResponse> fresh =
        new Duplex<>(connection, Methods.RUN_SESSION, token);
    replaceStream(fresh, Failures.sessionLost("it did not open", null));
    return fresh.exchange(opening);
  }

  private void replaceStream(
      @Nullable Duplex<SessionRequest, SessionResponse> fresh, PteronException why) {
    Duplex<SessionRequest, SessionResponse> unwanted;
    synchronized (this) {
      if (fresh != null && (ended != null || isOpen)) {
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

  private void send(Duplex<SessionRequest, SessionResponse> stream, Call call) {
    SessionCall.Builder message = call.message.toBuilder();
    Deadline patience = null;
    if (call.deadline != null) {
      long left = call.deadline.timeRemaining(NANOSECONDS);
      if (left <= 0) {
        finish(call, null, Failures.timedOut());
        return;
      }
      message.setTimeoutNanos(left);
      patience = call.deadline.offset(Duplex.GRACE_SECONDS, SECONDS);
    }

    CompletableFuture<SessionResponse> reply =
        stream.exchange(SessionRequest.newBuilder().setCall(message).build());
    Futures.at(patience, reply, () -> end(Failures.sessionLost("the server fell silent", null)));
    Futures.whenDone(
        reply,
        (response, error) -> {
          if (error != null) {
            end(asLoss(error));
          } else if (response.hasResult()) {
            finish(call, response.getResult(), null);
          } else if (response.hasError()) {
            finish(call, null, Failures.fromCall(response.getError()));
          } else {
            end(asLoss(Failures.unreadableReply()));
          }
        });
  }

  private void finish(Call call, @Nullable ExecuteResponse response, @Nullable Throwable error) {
    Call next;
    synchronized (this) {
      next = waiting.poll();
      running = next;
    }
    if (error != null) {
      call.result.completeExceptionally(error);
    } else {
      call.result.complete(response);
    }
    if (next != null) {
      Futures.WORKERS.execute(() -> run(next));
    }
  }

  static PteronException asLoss(Throwable error) {
    if (error instanceof PteronException) {
      Reason reason = ((PteronException) error).getReason();
      if (reason == Reason.SESSION_LOST || reason == Reason.CANCELLED) {
        return (PteronException) error;
      }
    }
    return Failures.sessionLost(String.valueOf(error.getMessage()), error);
  }
}
