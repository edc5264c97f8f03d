package dev.pteron;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import dev.pteron.internal.proto.ConversationRequest;
import dev.pteron.internal.proto.ConversationResponse;
import dev.pteron.internal.proto.FinishReason;
import dev.pteron.internal.proto.Finished;
import dev.pteron.internal.proto.GenerateTurn;
import dev.pteron.internal.proto.SessionOpened;
import dev.pteron.internal.proto.TextChunk;
import dev.pteron.internal.proto.TextServiceGrpc;
import io.grpc.Server;
import io.grpc.Status;
import io.grpc.inprocess.InProcessServerBuilder;
import io.grpc.stub.StreamObserver;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.LinkedBlockingQueue;
import org.jspecify.annotations.NullUnmarked;
import org.junit.After;
import org.junit.Before;
import org.junit.Test;

/** The test plays the server's part in a conversation, so each race comes out as it chooses. */
@NullUnmarked
public final class ScriptedTextTest {
  private final BlockingQueue<ConversationRequest> requests = new LinkedBlockingQueue<>();
  private final BlockingQueue<String> results = new LinkedBlockingQueue<>();
  private final CompletableFuture<Throwable> cancellation = new CompletableFuture<>();
  private volatile StreamObserver<ConversationResponse> replies;
  private Server server;
  private LlmModule module;

  private final class Service extends TextServiceGrpc.TextServiceImplBase {
    @Override
    public StreamObserver<ConversationRequest> runConversation(
        StreamObserver<ConversationResponse> stream) {
      replies = stream;
      return new StreamObserver<>() {
        @Override
        public void onNext(ConversationRequest request) {
          requests.add(request);
        }

        @Override
        public void onError(Throwable error) {
          cancellation.complete(error);
        }

        @Override
        public void onCompleted() {}
      };
    }
  }

  @Before
  public void start() throws IOException {
    server = InProcessServerBuilder.forName("scripted").addService(new Service()).build().start();
    module = new LlmModule("http://localhost/m", 0.5f);
  }

  @After
  public void stop() throws InterruptedException {
    module.close();
    server.shutdownNow().awaitTermination();
  }

  private CompletableFuture<Void> generate() {
    return CompletableFuture.runAsync(() -> module.generate("hi", results::add), Futures.WORKERS);
  }

  private ConversationRequest next() throws InterruptedException {
    return requests.poll(120, SECONDS);
  }

  private void open() {
    replies.onNext(ConversationResponse.newBuilder().setOpened(SessionOpened.newBuilder()).build());
  }

  private void say(String text) {
    replies.onNext(
        ConversationResponse.newBuilder().setChunk(TextChunk.newBuilder().setText(text)).build());
  }

  private void finish() {
    Finished.Builder finished = Finished.newBuilder().setReason(FinishReason.FINISH_REASON_STOPPED);
    replies.onNext(ConversationResponse.newBuilder().setFinished(finished).build());
  }

  private static PteronException.Reason failure(CompletableFuture<?> call) {
    ExecutionException error = assertThrows(ExecutionException.class, () -> call.get(120, SECONDS));
    return ((PteronException) error.getCause()).getReason();
  }

  @Test
  public void aStopWhileItOpensFollowsTheTurnAndWhatIsOnItsWayStillComes() throws Exception {
    CompletableFuture<Void> call = generate();
    assertTrue(next().hasOpen());
    module.stop();
    module.stop();
    open();
    GenerateTurn turn = next().getGenerate();
    assertEquals(
        List.of(128, true, 0.5f, 0.9f, true),
        List.<Object>of(
            turn.getOptions().getMaxContextTokens(),
            turn.getOptions().getEcho(),
            turn.getOptions().getTemperature(),
            turn.getOptions().getTopP(),
            turn.getPrompt().hasBosCount()));
    assertTrue(next().hasStop());
    List.of("a", "", "b", "c").forEach(this::say);
    finish();
    call.get(120, SECONDS);
    assertEquals(List.of("a", "b", "c"), List.copyOf(results));

    module.stop();
    CompletableFuture<Void> second = generate();
    assertTrue(next().hasGenerate());
    say("d");
    finish();
    second.get(120, SECONDS);
    assertEquals(List.of(), List.copyOf(requests));
  }

  @Test
  public void openingIsRetriedButATurnNeverIs() throws Exception {
    CompletableFuture<Void> call = generate();
    assertTrue(next().hasOpen());
    replies.onError(Status.UNAVAILABLE.asException());
    assertTrue(next().hasOpen());
    open();
    assertTrue(next().hasGenerate());
    replies.onError(Status.UNAVAILABLE.asException());
    assertEquals(PteronException.Reason.SESSION_LOST, failure(call));
    assertEquals(PteronException.Reason.SESSION_LOST, failure(generate()));
    assertEquals(List.of(), List.copyOf(requests));
  }

  @Test
  public void aServerThatOutstaysATurnsTimeoutIsGivenUp() throws Exception {
    module.close();
    LlmModuleConfig.Builder config = LlmModuleConfig.create().modulePath("http://localhost/m");
    module = new LlmModule(config.loadOptions(new LoadOptions().withTimeout(3, SECONDS)).build());
    CompletableFuture<Void> call = generate();
    assertTrue(next().hasOpen());
    open();
    long left = next().getGenerate().getTimeoutNanos();
    assertTrue(0 < left && left < SECONDS.toNanos(3));
    assertEquals(PteronException.Reason.SESSION_LOST, failure(call));
    assertNotNull(cancellation.get(120, SECONDS));
  }

  @Test
  public void closingEndsACallThatIsStillOpening() throws Exception {
    CompletableFuture<Void> call = generate();
    assertTrue(next().hasOpen());
    module.close();
    assertEquals(PteronException.Reason.CANCELLED, failure(call));
    assertNotNull(cancellation.get(120, SECONDS));
  }
}
