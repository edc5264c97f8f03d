package dev.pteron.internal.android;

import static dev.pteron.contract.Checks.assertFails;
import static org.junit.Assert.assertEquals;

import android.os.Build;
import android.util.Log;
import dev.pteron.Client;
import dev.pteron.Module;
import dev.pteron.PteronException.Reason;
import dev.pteron.contract.CallsTest;
import dev.pteron.contract.CorpusTest;
import dev.pteron.contract.StateTest;
import dev.pteron.contract.TextTest;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.junit.runners.Suite;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.shadows.ShadowLog;

/** The contract again, on the framework of Android 7.0. The JVM and its java.* are the host's. */
@RunWith(Suite.class)
@Suite.SuiteClasses({
  RobolectricTest.Corpus.class,
  RobolectricTest.Calls.class,
  RobolectricTest.State.class,
  RobolectricTest.Text.class,
  RobolectricTest.Platform.class
})
public final class RobolectricTest {
  @RunWith(RobolectricTestRunner.class)
  public static final class Corpus extends CorpusTest {}

  @RunWith(RobolectricTestRunner.class)
  public static final class Calls extends CallsTest {}

  @RunWith(RobolectricTestRunner.class)
  public static final class State extends StateTest {}

  @RunWith(RobolectricTestRunner.class)
  public static final class Text extends TextTest {}

  @RunWith(RobolectricTestRunner.class)
  public static final class Platform {
    @Test
    public void theLogGoesToLogcat() {
      assertEquals(24, Build.VERSION.SDK_INT);
      Client.builder("http://models.test").token("secret").build().close();
      ShadowLog.LogItem item = ShadowLog.getLogsForTag("Pteron").get(0);
      assertEquals(Log.WARN, item.type);
      assertEquals("the token for http://models.test:80 travels unencrypted", item.msg);
    }

    @Test
    public void aPathIsRefusedWithTheChangeToMake() {
      assertFails(Reason.UNSUPPORTED, () -> Module.load("model.pte"), "give the model's URL");
    }
  }
}
