package dev.pteron.internal.desktop;

import static dev.pteron.contract.Checks.assertFails;
import static dev.pteron.contract.Checks.eventually;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import dev.pteron.Client;
import dev.pteron.LlmModule;
import dev.pteron.Module;
import dev.pteron.PteronException.Reason;
import dev.pteron.contract.Case;
import dev.pteron.contract.Server;
import dev.pteron.contract.TextTest;
import dev.pteron.internal.Launcher;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.junit.After;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

public final class LocalTest {
  private static final Path ADD = Case.FIXTURES.resolve("add/model.pte");

  @Rule public final TemporaryFolder folder = new TemporaryFolder();

  private static List<ProcessHandle> children() {
    return ProcessHandle.current().children().toList();
  }

  @After
  public void noServerIsLeft() throws Exception {
    eventually("every server ends", () -> children().isEmpty());
  }

  @Test
  public void aFileRunsWithItsWeightsAndItsState() throws Exception {
    for (String name : List.of("external-xnn-two-files", "state-kv-cache")) {
      try (Module module = Module.load(Case.programs().resolve(name + "/model.pte").toString())) {
        Case.program(name).run(module);
      }
    }
  }

  @Test
  public void aLanguageModelRunsWithTheTokenizerBesideIt() throws Exception {
    TextTest.Greedy expected = new TextTest.Greedy(5);
    StringBuilder text = new StringBuilder();
    try (LlmModule module = new LlmModule(TextTest.MODELS.resolve("f32/model.pte").toString(), 0)) {
      module.generate(expected.prompt, text::append, false);
    }
    assertEquals(expected.text, text.toString());
  }

  @Test
  public void aFileMayHaveAnyNameAndMayGoOnceItIsLoaded() throws Exception {
    for (String name :
        List.of("my model (1).v2.pte", "--help.PTE", "download.tmp", "model", ".pte")) {
      Path file = Files.copy(ADD, folder.getRoot().toPath().resolve(name));
      try (Module module = Module.load(file.toString())) {
        Files.delete(file);
        Case.fixture("add").run(module);
      }
    }
    Path link = Files.createSymbolicLink(folder.getRoot().toPath().resolve("link.pte"), ADD);
    try (Module module = Module.load(link.toString())) {
      Case.fixture("add").run(module);
    }
  }

  @Test
  public void aFolderServesAllItsModelsFromOneProcess() throws Exception {
    try (Client client = Client.startLocal(Case.FIXTURES.toString())) {
      Case.fixture("add").run(client.load("add"));
      Case.fixture("dtypes").run(client.load("dtypes"));
      assertEquals(1, children().size());
    }
  }

  @Test
  public void whatIsNoProgramIsRefusedByName() throws Exception {
    assertFails(
        Reason.MODEL_NOT_FOUND, () -> Module.load("absent.pte"), "absent.pte does not exist");
    assertFails(Reason.MODEL_NOT_FOUND, () -> Module.load(Case.FIXTURES.toString()), "is a folder");
    assertFails(
        Reason.DAMAGED_MODEL, () -> Module.load(folder.newFile("empty.pte").toString()), "empty");
  }

  @Test
  public void theServerAnswersOnlyToItsKeyWhichNoCommandLineShows() throws Exception {
    Launcher.Server server = new ProcessLauncher().launch(ADD.toFile());
    try (Client stranger = Client.builder("http://" + server.address()).build()) {
      assertFails(Reason.UNAUTHENTICATED, () -> stranger.load("model"));
      assertFalse(children().get(0).info().commandLine().orElseThrow().contains(server.key()));
    } finally {
      server.stop();
    }
  }

  @Test
  public void aServerThatDiesSaysHow() throws Exception {
    try (Module module = Module.load(ADD.toString())) {
      children().get(0).destroyForcibly();
      eventually("it has died", () -> children().isEmpty());
      assertFails(
          Reason.UNAVAILABLE, () -> Case.fixture("add").run(module), "ended with status 137");
    }
  }

  @Test
  public void aServerThatCannotStartSaysWhy() throws Exception {
    Process jvm = startJvm(Map.of("PTERON_THREADS", "many"));
    String output = new String(jvm.getInputStream().readAllBytes(), UTF_8);
    assertTrue(output, output.matches("(?s).*cannot start a server.*bad value \"many\".*"));
  }

  @Test
  public void theServerEndsWhenItsJvmIsKilled() throws Exception {
    // A setting meant for another server must not reach this one.
    Process jvm = startJvm(Map.of("PTERON_TLS_CERT", "absent.pem"));
    ProcessHandle server;
    try {
      assertEquals(
          "loaded",
          new BufferedReader(new InputStreamReader(jvm.getInputStream(), UTF_8)).readLine());
      server = jvm.children().findAny().orElseThrow();
    } finally {
      jvm.destroyForcibly();
    }
    // An orphan stays listed until the system collects it, but has no command by then.
    eventually("the server ends", () -> server.info().command().isEmpty());
  }

  @Test
  public void aMissingPlatformJarIsNamed() throws Exception {
    String binary = System.clearProperty("pteron.binary");
    try {
      assertFails(
          Reason.OTHER,
          () -> Module.load(ADD.toString()),
          "add the dependency dev.pteron:pteron-desktop:0.",
          "classifier " + Platform.current().classifier());
    } finally {
      System.setProperty("pteron.binary", binary);
    }
  }

  @Test
  public void eachPlatformHasItsClassifier() throws Exception {
    assertEquals("linux-x86_64", Platform.of("Linux", "amd64").classifier());
    assertEquals("linux-aarch_64", Platform.of("Linux", "aarch64").classifier());
    assertEquals("osx-x86_64", Platform.of("Mac OS X", "x86_64").classifier());
    assertEquals("osx-aarch_64", Platform.of("Mac OS X", "aarch64").classifier());
    assertEquals("windows-x86_64", Platform.of("Windows 11", "amd64").classifier());
    assertEquals("pteron.exe", Platform.of("Windows 11", "aarch64").executableName());
    assertThrows(IOException.class, () -> Platform.of("FreeBSD", "amd64"));
  }

  @Test
  public void theLogGoesToSystemLogger() {
    List<String> lines = new ArrayList<>();
    java.util.logging.Logger logger = java.util.logging.Logger.getLogger("dev.pteron");
    logger.setFilter(record -> !lines.add(record.getLevel() + " " + record.getMessage()));
    Client.builder("http://models.test").token("secret").build().close();
    logger.setFilter(null);
    assertEquals(List.of("WARNING the token for http://models.test:80 travels unencrypted"), lines);
  }

  private static Process startJvm(Map<String, String> variables) throws IOException {
    ProcessBuilder jvm =
        new ProcessBuilder(
            Path.of(System.getProperty("java.home"), "bin/java").toString(),
            "-XX:TieredStopAtLevel=1",
            "-Dpteron.binary=" + Server.binary(),
            "-cp",
            System.getProperty("java.class.path"),
            Holder.class.getName(),
            ADD.toString());
    jvm.environment().putAll(variables);
    return jvm.redirectErrorStream(true).start();
  }

  /** Loads a file, and waits to be killed. */
  public static final class Holder {
    private Holder() {}

    public static void main(String[] args) throws Exception {
      try (Module module = Module.load(args[0])) {
        module.loadMethod("forward");
        System.out.println("loaded");
        Thread.sleep(120_000);
      }
    }
  }
}
