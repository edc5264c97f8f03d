package dev.pteron;

import static java.util.Objects.requireNonNull;

import dev.pteron.PteronException.Reason;
import dev.pteron.internal.proto.Chat;
import dev.pteron.internal.proto.ChatMessage;
import dev.pteron.internal.proto.ConversationRequest;
import dev.pteron.internal.proto.Finished;
import dev.pteron.internal.proto.GenerateOptions;
import dev.pteron.internal.proto.GenerateTurn;
import dev.pteron.internal.proto.PrefillTurn;
import dev.pteron.internal.proto.Prompt;
import dev.pteron.internal.proto.TextChunk;
import java.io.Closeable;
import java.util.List;

/**
 * A language model that runs on a Pteron server, with the text methods of ExecuTorch's class of
 * that name. Its context carries over from call to call, until {@link #resetContext}.
 *
 * <p>Its calls block, and take turns if several threads make them. {@link #stop} and {@link #close}
 * don't wait, and are the only ones that a callback may make.
 *
 * <p>A failed call throws a {@link PteronException}, and is never retried. It either leaves the
 * context as it was or throws {@link SessionLostException}. A call whose thread is interrupted, or
 * whose {@code onResult} throws, loses the context too. Calls then fail until it is reset.
 */
public final class LlmModule implements Closeable {
  private static final int DEFAULT_SEQ_LEN = 128;

  private final Conversation conversation;
  private final float temperature;
  private final int numBos;
  private final Abandoned watcher;

  /** Not this object's monitor, under which a caller may well call {@link #stop}. */
  private final Object lock = new Object();

  /** It is written as each call ends, so until then this module doesn't count as abandoned. */
  private volatile boolean isBusy;

  private long loadStartMillis;
  private long loadEndMillis;

  /**
   * Makes a module without waiting for the network. For a token or a private certificate authority,
   * or to share a connection between modules, use {@link Client#loadLlm}.
   *
   * @param modulePath a model's URL, such as {@code https://models.example.com:8001/llama}. On the
   *     desktop it may be the path of a .pte file with its tokenizer.json beside it, which then
   *     gets a private server of its own.
   * @param temperature that of the calls which give none. 0 takes the likeliest token each time.
   */
  public LlmModule(String modulePath, float temperature) {
    this(LlmModuleConfig.create().modulePath(modulePath).temperature(temperature).build());
  }

  /** As {@link #LlmModule(String, float)}, with more settings. */
  public LlmModule(LlmModuleConfig config) {
    this(converse(config), config.getTemperature(), config.getNumBos());
  }

  LlmModule(Conversation conversation) {
    this(conversation, LlmModuleConfig.DEFAULT_TEMPERATURE, 0);
  }

  private LlmModule(Conversation conversation, float temperature, int numBos) {
    this.conversation = conversation;
    this.temperature = temperature < 0 ? LlmModuleConfig.DEFAULT_TEMPERATURE : temperature;
    this.numBos = numBos;
    this.watcher = Abandoned.watch(this, conversation::close);
  }

  private static Conversation converse(LlmModuleConfig config) {
    Location found = new Location(config.getModulePath());
    return found.client.converse(found.model, config.getLoadOptions(), found.client::close);
  }

  /** Has the server load the model now. Otherwise the first call waits for that. */
  public void load() {
    alone(
        () -> {
          long began = System.currentTimeMillis();
          conversation.load();
          loadStartMillis = began;
          loadEndMillis = System.currentTimeMillis();
        });
  }

  /** Echoes the prompt, and generates until it and the answer have 128 tokens. */
  public void generate(String prompt, LlmCallback llmCallback) {
    generate(prompt, DEFAULT_SEQ_LEN, llmCallback, true);
  }

  /** Echoes the prompt, and generates until it and the answer have {@code seqLen} tokens. */
  public void generate(String prompt, int seqLen, LlmCallback llmCallback) {
    generate(prompt, seqLen, llmCallback, true);
  }

  /** Generates until the prompt and the answer have 128 tokens. */
  public void generate(String prompt, LlmCallback llmCallback, boolean echo) {
    generate(prompt, DEFAULT_SEQ_LEN, llmCallback, echo);
  }

  /** Generates until the prompt and the answer have {@code seqLen} tokens. */
  public void generate(String prompt, int seqLen, LlmCallback llmCallback, boolean echo) {
    generate(prompt, seqLen, llmCallback, echo, LlmGenerationConfig.MODULES_TEMPERATURE, 0, 0);
  }

  /** Generates with the settings that have these names in {@link LlmGenerationConfig.Builder}. */
  public void generate(
      String prompt,
      int seqLen,
      LlmCallback llmCallback,
      boolean echo,
      float temperature,
      int numBos,
      int numEos) {
    LlmGenerationConfig.Builder config =
        LlmGenerationConfig.create().seqLen(seqLen).echo(echo).temperature(temperature);
    generate(prompt, config.numBos(numBos).numEos(numEos).build(), llmCallback);
  }

  /**
   * Adds a prompt to the context, and then what the model generates.
   *
   * @param prompt text that is taken as it is, with no chat template. If it is empty, the model
   *     goes on from the context, as after {@link #prefillPrompt}.
   */
  public void generate(String prompt, LlmGenerationConfig config, LlmCallback llmCallback) {
    alone(
        () -> {
          GenerateTurn.Builder turn = GenerateTurn.newBuilder().setOptions(options(config));
          if (!prompt.isEmpty() || config.getNumBos() > 0 || config.getNumEos() > 0) {
            turn.setPrompt(text(prompt, config.getNumBos(), config.getNumEos()));
          }
          answer(turn, llmCallback);
        });
  }

  /**
   * As {@code generate}, with the model's chat template. Chat and plain text can't share a context.
   *
   * @param messages only the new ones. The context has the earlier ones, and the model's answers.
   */
  public void chat(List<LlmMessage> messages, LlmGenerationConfig config, LlmCallback llmCallback) {
    Chat.Builder chat = Chat.newBuilder();
    for (LlmMessage message : messages) {
      chat.addMessages(
          ChatMessage.newBuilder().setRole(message.getRole()).setContent(message.getContent()));
    }
    GenerateTurn.Builder turn =
        GenerateTurn.newBuilder().setPrompt(Prompt.newBuilder().setChat(chat));
    alone(() -> answer(turn.setOptions(options(config).setEcho(false)), llmCallback));
  }

  /** Adds text to the context and has the model read it now, so the next answer starts sooner. */
  public void prefillPrompt(String prompt) {
    alone(
        () -> {
          PrefillTurn.Builder turn = PrefillTurn.newBuilder().setPrompt(text(prompt, 0, 0));
          conversation.turn(ConversationRequest.newBuilder().setPrefill(turn).build(), chunk -> {});
        });
  }

  /**
   * Ends the answer that is being generated, if there is one. The results that are on their way
   * still come, and the context keeps them.
   */
  public void stop() {
    conversation.stop();
  }

  /**
   * Empties the context, once any call has ended. It doesn't wait for the network. This is also the
   * way on from a {@link SessionLostException}.
   */
  public void resetContext() {
    alone(conversation::reset);
  }

  /** The same as {@link #close}. */
  public void resetNative() {
    close();
  }

  /** Cancels any call and frees the context, without blocking. It may be called twice. */
  @Override
  public void close() {
    watcher.close();
  }

  private void alone(Runnable call) {
    synchronized (lock) {
      if (isBusy) {
        throw new IllegalStateException("a callback may only call stop and close");
      }
      conversation.checkOpen();
      isBusy = true;
      try {
        call.run();
      } finally {
        isBusy = false;
      }
    }
  }

  private GenerateOptions.Builder options(LlmGenerationConfig config) {
    return config.toOptions(temperature, conversation.contextTokens());
  }

  private Prompt text(String text, int callsBos, int eos) {
    int bos = callsBos == 0 && conversation.contextTokens() == 0 ? numBos : callsBos;
    return Prompt.newBuilder().setText(text).setBosCount(bos).setEosCount(eos).build();
  }

  private void answer(GenerateTurn.Builder turn, LlmCallback callback) {
    requireNonNull(callback);
    LlmStats stats = new LlmStats(loadStartMillis, loadEndMillis);
    Finished finished;
    try {
      ConversationRequest request = ConversationRequest.newBuilder().setGenerate(turn).build();
      finished = conversation.turn(request, chunk -> deliver(chunk, stats, callback));
    } catch (PteronException e) {
      callback.onError(errorCode(e.getReason()), String.valueOf(e.getMessage()));
      throw e;
    }
    callback.onStats(stats.toJson(finished));
  }

  private static void deliver(TextChunk chunk, LlmStats stats, LlmCallback callback) {
    if (!chunk.getIsPrompt()) {
      stats.noteToken();
    }
    if (!chunk.getText().isEmpty()) {
      callback.onResult(chunk.getText());
    }
  }

  /** The values of ExecuTorch's {@code Error}. */
  private static int errorCode(Reason reason) {
    switch (reason) {
      case SESSION_LOST:
      case CANCELLED:
        return 0x02; // InvalidState
      case UNSUPPORTED:
        return 0x10; // NotSupported
      case INVALID_INPUT:
      case PROMPT_TOO_LONG:
      case MESSAGE_TOO_LARGE:
        return 0x12; // InvalidArgument
      case MODEL_NOT_FOUND:
      case DEVICE_NOT_FOUND:
        return 0x20; // NotFound
      case UNAVAILABLE:
      case TLS:
      case UNAUTHENTICATED:
      case PERMISSION_DENIED:
        return 0x22; // AccessFailed
      case DAMAGED_MODEL:
      case NOT_A_TEXT_MODEL:
        return 0x23; // InvalidProgram
      case QUEUE_FULL:
      case DEVICE_LIMIT:
      case TOO_MANY_SESSIONS:
      case RATE_LIMITED:
      case SERVER_BUSY:
      case DEADLINE_EXCEEDED:
        return 0x25; // OutOfResources
      default:
        return 0x01; // Internal
    }
  }
}
