package dev.pteron;

import static java.util.Objects.requireNonNull;

import dev.pteron.PteronException.Reason;
import dev.pteron.internal.Log;
import dev.pteron.internal.proto.DescribeModelRequest;
import dev.pteron.internal.proto.DescribeModelResponse;
import dev.pteron.internal.proto.ExecuteRequest;
import dev.pteron.internal.proto.ExecuteResponse;
import dev.pteron.internal.proto.ModelRef;
import dev.pteron.internal.proto.ModelServiceGrpc;
import dev.pteron.internal.proto.OpenSession;
import dev.pteron.internal.proto.Placement;
import dev.pteron.internal.proto.SessionCall;
import io.grpc.Deadline;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import org.jspecify.annotations.Nullable;

/** What stands behind a {@link Module} and its views: a model's description, and its session. */
final class Model {
  /** Replicas take up a new version at different times, so the next one in turn may lack it. */
  private static final int MAX_REPLICAS_ASKED = 64;

  private static final int MAX_VERSIONS_KEPT = 8;

  private final Connection connection;
  private final ModelRef ref;
  private final Placement placement;
  private final Runnable release;

  /** Each with its module, which must not count as abandoned meanwhile. */
  private final Map<Call, Module> calls = new ConcurrentHashMap<>();

  /** During a rollout, answers alternate between versions. By number and fingerprint. */
  private final Map<List<Long>, DescribeModelResponse> versions = new ConcurrentHashMap<>();

  private volatile DescribeModelResponse description;
  private volatile boolean isClosed;
  private @Nullable Session session;

  private Model(
      Connection connection,
      OpenSession target,
      DescribeModelResponse description,
      Runnable release) {
    this.connection = connection;
    this.ref = target.getModel();
    this.placement = target.getPlacement();
    this.description = description;
    this.release = release;
    this.session = newSessionIfStateful();
    remember(description);
  }

  /** The model runs {@code release} when it is closed. */
  static CompletableFuture<Model> load(
      Connection connection, String name, LoadOptions options, Runnable release) {
    connection.checkOpen();
    OpenSession target = options.target(name);
    return Futures.map(
        describe(connection, target.getModel(), options.timeout.fromNow()),
        description -> new Model(connection, target, description, release));
  }

  private static CompletableFuture<DescribeModelResponse> describe(
      Connection connection, ModelRef ref, @Nullable Deadline deadline) {
    DescribeModelRequest request = DescribeModelRequest.newBuilder().setModel(ref).build();
    return connection.call(ModelServiceGrpc.getDescribeModelMethod(), request, deadline);
  }

  DescribeModelResponse description() {
    checkOpen();
    return description;
  }

  /**
   * Makes a call. If {@code isAsync}, the inputs are safe to refill on return, and the result is
   * completed on a thread that a callback may block.
   */
  CompletableFuture<EValue[]> execute(
      Module caller, String method, EValue[] inputs, @Nullable Deadline deadline, boolean isAsync) {
    checkOpen();
    ExecuteRequest request =
        ExecuteRequest.newBuilder()
            .setModel(ref)
            .setPlacement(placement)
            .setMethod(method)
            .addAllInputs(Wire.encode(inputs, isAsync))
            .build();
    try {
      connection.checkSize(request);
    } catch (PteronException e) {
      return Futures.failed(e);
    }

    Call call = new Call(currentSession(), deadline, isAsync);
    calls.put(call, caller);
    Futures.whenDone(call.result, () -> calls.remove(call));
    if (isClosed) {
      call.fail(Failures.moduleClosed());
    } else {
      call.start(request);
    }
    return call.result;
  }

  void resetState() {
    checkOpen();
    Session old;
    synchronized (this) {
      old = session;
      session = newSessionIfStateful();
    }
    if (old != null) {
      old.end(Failures.sessionLost("the module's state was reset", null));
    }
  }

  void close() {
    synchronized (this) {
      if (isClosed) {
        return;
      }
      isClosed = true;
    }
    Session last = currentSession();
    if (last != null) {
      last.end(Failures.moduleClosed());
    }
    for (Call call : calls.keySet()) {
      call.fail(Failures.moduleClosed());
    }
    release.run();
  }

  private void checkOpen() {
    if (isClosed) {
      throw new IllegalStateException("the module is closed");
    }
    connection.checkOpen();
  }

  private void remember(DescribeModelResponse version) {
    if (versions.size() >= MAX_VERSIONS_KEPT) {
      versions.clear();
    }
    versions.put(Arrays.asList(version.getModel().getVersion(), version.getFingerprint()), version);
  }

  /** The fingerprint tells if a version's files have been replaced. */
  private static boolean describes(DescribeModelResponse description, ExecuteResponse response) {
    return description.getModel().getVersion() == response.getModel().getVersion()
        && description.getFingerprint() == response.getFingerprint();
  }

  private String nameOf(DescribeModelResponse version) {
    return ref.getName() + " version " + version.getModel().getVersion();
  }

  private synchronized @Nullable Session currentSession() {
    return session;
  }

  private @Nullable Session newSessionIfStateful() {
    OpenSession open = OpenSession.newBuilder().setModel(ref).setPlacement(placement).build();
    return description.getStateful() ? new Session(connection, open) : null;
  }

  /** One call, from its request to the values that its caller gets. */
  private final class Call {
    final CompletableFuture<EValue[]> result = new CompletableFuture<>();

    private final @Nullable Session session;
    private final @Nullable Deadline deadline;
    private final boolean isAsync;

    /** The values or the failure that the result is to be completed with. */
    private volatile @Nullable Object outcome;

    Call(@Nullable Session session, @Nullable Deadline deadline, boolean isAsync) {
      this.session = session;
      this.deadline = deadline;
      this.isAsync = isAsync;
    }

    void start(ExecuteRequest request) {
      CompletableFuture<ExecuteResponse> reply;
      Session session = this.session;
      if (session == null) {
        reply = connection.call(Methods.EXECUTE, request, deadline);
        Futures.whenDone(result, () -> reply.cancel(false));
      } else {
        SessionCall call =
            SessionCall.newBuilder()
                .setMethod(request.getMethod())
                .addAllInputs(request.getInputsList())
                .build();
        reply = session.call(call, deadline);
        Futures.whenDone(
            result, (values, error) -> endUnlessDelivered(session, error == null ? values : error));
      }
      Futures.whenDone(
          reply,
          (response, error) -> {
            if (error != null) {
              fail(error);
            } else if (isAsDescribed(response)) {
              deliver(response);
            } else {
              Futures.WORKERS.execute(() -> followVersion(response, 1));
            }
          });
    }

    private boolean isAsDescribed(ExecuteResponse response) {
      DescribeModelResponse known = description;
      return describes(known, response) && (session != null || !known.getStateful());
    }

    /** A caller that completed the future itself can't know whether the call changed the state. */
    @SuppressWarnings("ReferenceEquality")
    private void endUnlessDelivered(Session session, Object seen) {
      if (seen != outcome) {
        session.end(Failures.sessionLost("a call was given up before its reply came", null));
      }
    }

    /** Labels and shapes must be those of the version that answered before its answer is seen. */
    private void followVersion(ExecuteResponse response, int asked) {
      DescribeModelResponse known =
          versions.get(Arrays.asList(response.getModel().getVersion(), response.getFingerprint()));
      if (known != null) {
        adopt(known, response);
        return;
      }
      CompletableFuture<DescribeModelResponse> described =
          describe(connection, response.getModel(), deadline);
      Futures.whenDone(result, () -> described.cancel(false));
      Futures.whenDone(
          described,
          (fresh, error) -> {
            if (error == null && describes(fresh, response)) {
              remember(fresh);
              Log.write(Logger.Level.INFO, nameOf(fresh) + " now answers");
              adopt(fresh, response);
            } else if (error != null && !(error instanceof NotFoundException)) {
              withhold(error);
            } else if (asked < MAX_REPLICAS_ASKED) {
              followVersion(response, asked + 1);
            } else {
              withhold(
                  PteronException.of(
                      Reason.UNAVAILABLE, ref.getName() + " changed during the call"));
            }
          });
    }

    private void adopt(DescribeModelResponse fresh, ExecuteResponse response) {
      if (session == null && fresh.getStateful()) {
        PteronException lost =
            Failures.sessionLost(
                nameOf(fresh) + " keeps state between calls, and the one before did not", null);
        becomeStateful(fresh, lost);
        fail(lost);
      } else {
        description = fresh;
        deliver(response);
      }
    }

    private void deliver(ExecuteResponse response) {
      EValue[] values;
      try {
        values = Wire.decode(response.getOutputsList());
      } catch (PteronException e) {
        withhold(e);
        return;
      }
      outcome = values;
      complete(() -> result.complete(values));
    }

    /** The call ran, but its caller won't get the outputs. */
    private void withhold(Throwable error) {
      if (session == null) {
        fail(error);
        return;
      }
      PteronException lost = Session.asLoss(error);
      session.end(lost);
      fail(lost);
    }

    void fail(Throwable error) {
      outcome = error;
      complete(() -> result.completeExceptionally(error));
    }

    private void complete(Runnable completion) {
      if (isAsync) {
        Futures.WORKERS.execute(completion);
      } else {
        completion.run();
      }
    }
  }

  /** Calls fail with {@code lost} until the caller resets the state, and then have a session. */
  private synchronized void becomeStateful(DescribeModelResponse fresh, PteronException lost) {
    if (session == null) {
      description = fresh;
      session = newSessionIfStateful();
      requireNonNull(session).end(lost);
    }
  }
}
