package dev.pteron;

import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.Deadline;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.jspecify.annotations.Nullable;

/**
 * The stream under a session or a conversation. One reply is awaited at a time, and at most one is
 * read ahead, so a slow caller holds the server back and piles nothing up.
 */
class Duplex<Q, R> {
  /** The server enforces a timeout, which keeps the state. We give up only if it has gone quiet. */
  static final long GRACE_SECONDS = 5;

  private final ClientCall<Q, R> call;

  private @Nullable CompletableFuture<R> awaited;
  private @Nullable R ahead;
  private @Nullable PteronException ended;

  Duplex(Connection connection, MethodDescriptor<Q, R> method, String token) {
    ClientCall.Listener<R> listener =
        new ClientCall.Listener<R>() {
          @Override
          public void onMessage(R response) {
            CompletableFuture<R> reply = takeAwaited(response);
            if (reply != null) {
              reply.complete(response);
            }
          }

          @Override
          public void onClose(Status status, Metadata trailers) {
            end(
                status.isOk()
                    ? Failures.sessionLost("the server closed its stream", null)
                    : connection.failure(status, trailers));
          }
        };
    call = connection.start(method, CallOptions.DEFAULT, token, listener);
  }

  /** Sends a request, and gives its first reply as {@link #receive} does. */
  CompletableFuture<R> exchange(Q request) {
    try {
      send(request);
    } catch (RuntimeException | Error e) {
      cancel(Failures.sessionLost("a call could not be sent", e));
      return Futures.failed(e);
    }
    return receive();
  }

  synchronized void send(Q request) {
    if (ended == null) {
      call.sendMessage(request);
    }
  }

  /** The reply fails only if the stream has ended. Cancelling it ends the stream. */
  CompletableFuture<R> receive() {
    CompletableFuture<R> reply = new CompletableFuture<>();
    synchronized (this) {
      if (ahead != null) {
        reply.complete(ahead);
        ahead = null;
      } else if (ended != null) {
        return Futures.failed(ended);
      } else {
        awaited = reply;
      }
      call.request(1);
    }
    Futures.whenDone(
        reply,
        (response, error) -> {
          if (error != null) {
            cancel(Failures.sessionLost("a call was given up", error));
          }
        });
    return reply;
  }

  /**
   * Ends an idle stream in good order. The future is done once the server has let go of the state,
   * or has been given up on.
   */
  CompletableFuture<?> finish() {
    synchronized (this) {
      if (ended == null) {
        call.halfClose();
      }
    }
    CompletableFuture<R> last = receive();
    Futures.at(Deadline.after(GRACE_SECONDS, TimeUnit.SECONDS), last, () -> last.cancel(false));
    return last.handle((reply, error) -> null);
  }

  /** Makes the server let go of the state. */
  void cancel(PteronException why) {
    end(why);
    synchronized (this) {
      ahead = null;
      call.cancel(why.getMessage(), null);
    }
  }

  private void end(PteronException why) {
    CompletableFuture<R> reply;
    synchronized (this) {
      if (ended != null) {
        return;
      }
      ended = why;
      reply = awaited;
      awaited = null;
    }
    if (reply != null) {
      reply.completeExceptionally(why);
    }
  }

  /** If nobody waits, the response is kept for the next who does. */
  private synchronized @Nullable CompletableFuture<R> takeAwaited(R response) {
    CompletableFuture<R> reply = awaited;
    awaited = null;
    if (reply == null && ended == null) {
      ahead = response;
    }
    return reply;
  }
}
